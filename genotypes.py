"""The genotypes of published cells. Add yours here and train it with `--arch NAME`.

An edge is a pair (operation, input). Inputs 0 and 1 are the outputs of the two previous cells, and
the cell's nodes are numbered from 2. Each line below is one node, the sum of two edges. The cell's
output is the concatenation of the `concat` nodes.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Genotype(NamedTuple):
    """The edges and output nodes of a normal cell and a reduction cell, as in the DARTS code."""

    normal: Sequence[tuple[str, int]]
    normal_concat: Sequence[int]
    reduce: Sequence[tuple[str, int]]
    reduce_concat: Sequence[int]


class Paper(NamedTuple):
    """The paper that published a genotype, and the ImageNet results reported in that paper."""

    authors: str
    year: int
    title: str
    imagenet_top1_error: float | None = None
    error_confirmed: bool = True  # False: the figure was not checked against the paper.
    own_network: bool = False  # The paper builds another network around this cell.
    imagenet_mult_adds: int | None = None  # In millions, as the paper counts them.


# fmt: off
NASNet = Genotype(
    normal=[
        ("sep_conv_5x5", 1), ("sep_conv_3x3", 0),
        ("sep_conv_5x5", 0), ("sep_conv_3x3", 0),
        ("avg_pool_3x3", 1), ("skip_connect", 0),
        ("avg_pool_3x3", 0), ("avg_pool_3x3", 0),
        ("sep_conv_3x3", 1), ("skip_connect", 1),
    ],
    normal_concat=[2, 3, 4, 5, 6],
    reduce=[
        ("sep_conv_5x5", 1), ("sep_conv_7x7", 0),
        ("max_pool_3x3", 1), ("sep_conv_7x7", 0),
        ("avg_pool_3x3", 1), ("sep_conv_5x5", 0),
        ("skip_connect", 3), ("avg_pool_3x3", 2),
        ("sep_conv_3x3", 2), ("max_pool_3x3", 1),
    ],
    reduce_concat=[4, 5, 6],
)
AmoebaNet = Genotype(
    normal=[
        ("avg_pool_3x3", 0), ("max_pool_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_5x5", 2),
        ("sep_conv_3x3", 0), ("avg_pool_3x3", 3),
        ("sep_conv_3x3", 1), ("skip_connect", 1),
        ("skip_connect", 0), ("avg_pool_3x3", 1),
    ],
    normal_concat=[4, 5, 6],
    reduce=[
        ("avg_pool_3x3", 0), ("sep_conv_3x3", 1),
        ("max_pool_3x3", 0), ("sep_conv_7x7", 2),
        ("sep_conv_7x7", 0), ("avg_pool_3x3", 1),
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
        ("conv_7x1_1x7", 0), ("sep_conv_3x3", 5),
    ],
    reduce_concat=[3, 4, 6],
)
DARTS_V1 = Genotype(
    normal=[
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 0),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("skip_connect", 2),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
        ("skip_connect", 2), ("max_pool_3x3", 0),
        ("max_pool_3x3", 0), ("skip_connect", 2),
        ("skip_connect", 2), ("avg_pool_3x3", 0),
    ],
    reduce_concat=[2, 3, 4, 5],
)
DARTS_V2 = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 1), ("skip_connect", 0),
        ("skip_connect", 0), ("dil_conv_3x3", 2),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
        ("skip_connect", 2), ("max_pool_3x3", 1),
        ("max_pool_3x3", 0), ("skip_connect", 2),
        ("skip_connect", 2), ("max_pool_3x3", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
PDARTS = Genotype(
    normal=[
        ("skip_connect", 0), ("dil_conv_3x3", 1),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 3),
        ("sep_conv_3x3", 0), ("dil_conv_5x5", 4),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("avg_pool_3x3", 0), ("sep_conv_5x5", 1),
        ("sep_conv_3x3", 0), ("dil_conv_5x5", 2),
        ("max_pool_3x3", 0), ("dil_conv_3x3", 1),
        ("dil_conv_3x3", 1), ("dil_conv_5x5", 3),
    ],
    reduce_concat=[2, 3, 4, 5],
)
PC_DARTS_cifar = Genotype(
    normal=[
        ("sep_conv_3x3", 1), ("skip_connect", 0),
        ("sep_conv_3x3", 0), ("dil_conv_3x3", 1),
        ("sep_conv_5x5", 0), ("sep_conv_3x3", 1),
        ("avg_pool_3x3", 0), ("dil_conv_3x3", 1),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_5x5", 1), ("max_pool_3x3", 0),
        ("sep_conv_5x5", 1), ("sep_conv_5x5", 2),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 3),
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 2),
    ],
    reduce_concat=[2, 3, 4, 5],
)
PC_DARTS_image = Genotype(
    normal=[
        ("skip_connect", 1), ("sep_conv_3x3", 0),
        ("sep_conv_3x3", 0), ("skip_connect", 1),
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 3),
        ("sep_conv_3x3", 1), ("dil_conv_5x5", 4),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_3x3", 0), ("skip_connect", 1),
        ("dil_conv_5x5", 2), ("max_pool_3x3", 1),
        ("sep_conv_3x3", 2), ("sep_conv_3x3", 1),
        ("sep_conv_5x5", 0), ("sep_conv_3x3", 3),
    ],
    reduce_concat=[2, 3, 4, 5],
)
DrNAS_cifar10 = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_5x5", 1),
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 2),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 2), ("dil_conv_5x5", 3),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("sep_conv_5x5", 1),
        ("dil_conv_5x5", 2), ("sep_conv_5x5", 1),
        ("sep_conv_5x5", 1), ("dil_conv_5x5", 3),
        ("skip_connect", 4), ("sep_conv_5x5", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
DrNAS_imagenet = Genotype(
    normal=[
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 0),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("dil_conv_3x3", 3),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("skip_connect", 2),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 2),
        ("sep_conv_3x3", 3), ("sep_conv_3x3", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
MSRDARTS = Genotype(
    normal=[
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 0),
        ("sep_conv_3x3", 2), ("dil_conv_5x5", 1),
        ("dil_conv_3x3", 3), ("dil_conv_3x3", 0),
        ("sep_conv_5x5", 1), ("dil_conv_5x5", 2),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_3x3", 0), ("dil_conv_3x3", 1),
        ("dil_conv_3x3", 1), ("sep_conv_5x5", 0),
        ("sep_conv_3x3", 0), ("dil_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_5x5", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SGAS_Cri1 = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("dil_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_5x5", 1), ("sep_conv_5x5", 3),
        ("skip_connect", 0), ("dil_conv_5x5", 2),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("dil_conv_5x5", 1),
        ("sep_conv_3x3", 0), ("skip_connect", 2),
        ("sep_conv_3x3", 1), ("skip_connect", 2),
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SGAS_Cri2_cifar = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 2),
        ("max_pool_3x3", 0), ("sep_conv_3x3", 3),
        ("sep_conv_3x3", 2), ("sep_conv_3x3", 3),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_3x3", 0), ("max_pool_3x3", 1),
        ("dil_conv_3x3", 0), ("max_pool_3x3", 1),
        ("max_pool_3x3", 0), ("sep_conv_3x3", 2),
        ("max_pool_3x3", 0), ("sep_conv_5x5", 2),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SGAS_Cri2_image = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("dil_conv_5x5", 0), ("dil_conv_3x3", 2),
        ("sep_conv_3x3", 1), ("dil_conv_5x5", 3),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_5x5", 0), ("dil_conv_3x3", 1),
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
        ("dil_conv_3x3", 0), ("dil_conv_5x5", 2),
        ("max_pool_3x3", 0), ("avg_pool_3x3", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
DARTS_MINUS = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_5x5", 1),
        ("sep_conv_3x3", 1), ("dil_conv_3x3", 2),
        ("skip_connect", 1), ("sep_conv_3x3", 0),
        ("skip_connect", 1), ("sep_conv_3x3", 0),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_3x3", 0), ("max_pool_3x3", 1),
        ("skip_connect", 2), ("max_pool_3x3", 0),
        ("skip_connect", 2), ("skip_connect", 3),
        ("skip_connect", 2), ("skip_connect", 3),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SDARTS_RS = Genotype(
    normal=[
        ("sep_conv_3x3", 1), ("sep_conv_3x3", 0),
        ("sep_conv_5x5", 1), ("skip_connect", 0),
        ("sep_conv_3x3", 3), ("skip_connect", 1),
        ("sep_conv_3x3", 1), ("dil_conv_3x3", 2),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("sep_conv_3x3", 1),
        ("skip_connect", 2), ("max_pool_3x3", 0),
        ("dil_conv_5x5", 3), ("max_pool_3x3", 0),
        ("sep_conv_3x3", 2), ("sep_conv_5x5", 3),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SDARTS_ADV = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("sep_conv_3x3", 1), ("skip_connect", 0),
        ("sep_conv_5x5", 0), ("dil_conv_3x3", 3),
        ("dil_conv_3x3", 4), ("skip_connect", 0),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("sep_conv_5x5", 1),
        ("skip_connect", 2), ("max_pool_3x3", 0),
        ("skip_connect", 3), ("skip_connect", 2),
        ("skip_connect", 2), ("sep_conv_5x5", 4),
    ],
    reduce_concat=[2, 3, 4, 5],
)
GDAS = Genotype(
    normal=[
        ("skip_connect", 0), ("skip_connect", 1),
        ("skip_connect", 0), ("sep_conv_5x5", 2),
        ("sep_conv_3x3", 3), ("skip_connect", 0),
        ("sep_conv_5x5", 4), ("sep_conv_3x3", 3),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("sep_conv_5x5", 0), ("sep_conv_3x3", 1),
        ("sep_conv_5x5", 2), ("sep_conv_5x5", 1),
        ("dil_conv_5x5", 2), ("sep_conv_3x3", 1),
        ("sep_conv_5x5", 0), ("sep_conv_5x5", 1),
    ],
    reduce_concat=[2, 3, 4, 5],
)
SNAS_mild = Genotype(
    normal=[
        ("sep_conv_3x3", 0), ("sep_conv_3x3", 1),
        ("skip_connect", 0), ("dil_conv_3x3", 1),
        ("skip_connect", 0), ("skip_connect", 1),
        ("skip_connect", 0), ("sep_conv_3x3", 1),
    ],
    normal_concat=[2, 3, 4, 5],
    reduce=[
        ("max_pool_3x3", 0), ("max_pool_3x3", 1),
        ("max_pool_3x3", 1), ("skip_connect", 2),
        ("max_pool_3x3", 1), ("skip_connect", 2),
        ("max_pool_3x3", 0), ("dil_conv_5x5", 2),
    ],
    reduce_concat=[2, 3, 4, 5],
)
# fmt: on

# The names that the authors' scripts use.
DARTS = DARTS_V2
PCDARTS = PC_DARTS_cifar
Cri1_CIFAR_3 = SGAS_Cri1
Cri1_CIFAR_Best = SGAS_Cri1
Cri1_ImageNet_3 = SGAS_Cri1
Cri1_ImageNet_Best = SGAS_Cri1
Cri2_CIFAR_3 = SGAS_Cri2_cifar
Cri2_CIFAR_Best = SGAS_Cri2_cifar
Cri2_ImageNet_1 = SGAS_Cri2_cifar
Cri2_CIFAR_4 = SGAS_Cri2_image
Cri2_ImageNet_2 = SGAS_Cri2_image
Cri2_ImageNet_Best = SGAS_Cri2_image
cifar10_s0_0 = DARTS_MINUS
cifar10_s0_best = DARTS_MINUS
c10_s5_random = SDARTS_RS
c10_s5_pgd = SDARTS_ADV
GDAS_V1 = GDAS

PAPERS = {
    "NASNet": Paper(
        "Zoph et al.",
        2018,
        "Learning Transferable Architectures for Scalable Image Recognition",
        26.0,
        own_network=True,
        imagenet_mult_adds=564,
    ),
    "AmoebaNet": Paper(
        "Real et al.",
        2019,
        "Regularized Evolution for Image Classifier Architecture Search",
        25.5,
        own_network=True,
    ),
    "DARTS_V1": Paper("Liu et al.", 2019, "DARTS: Differentiable Architecture Search"),
    "DARTS_V2": Paper(
        "Liu et al.",
        2019,
        "DARTS: Differentiable Architecture Search",
        26.7,
        imagenet_mult_adds=574,
    ),
    "PDARTS": Paper(
        "Chen et al.",
        2019,
        "Progressive Differentiable Architecture Search: "
        "Bridging the Depth Gap between Search and Evaluation",
        24.4,
    ),
    "PC_DARTS_cifar": Paper(
        "Xu et al.",
        2020,
        "PC-DARTS: Partial Channel Connections for Memory-Efficient Architecture Search",
        25.1,
    ),
    "PC_DARTS_image": Paper(
        "Xu et al.",
        2020,
        "PC-DARTS: Partial Channel Connections for Memory-Efficient Architecture Search",
        24.2,
        imagenet_mult_adds=597,
    ),
    "DrNAS_cifar10": Paper(
        "Chen et al.",
        2021,
        "DrNAS: Dirichlet Neural Architecture Search",
        24.2,
        error_confirmed=False,
    ),
    "DrNAS_imagenet": Paper(
        "Chen et al.", 2021, "DrNAS: Dirichlet Neural Architecture Search", 23.7
    ),
    "MSRDARTS": Paper(
        "Machida et al.",
        2020,
        "MSR-DARTS: Minimum Stable Rank of Differentiable Architecture Search",
        23.9,
    ),
    "SGAS_Cri1": Paper(
        "Li et al.",
        2020,
        "SGAS: Sequential Greedy Architecture Search",
        24.2,
        imagenet_mult_adds=585,
    ),
    "SGAS_Cri2_cifar": Paper(
        "Li et al.", 2020, "SGAS: Sequential Greedy Architecture Search", 24.44
    ),
    "SGAS_Cri2_image": Paper(
        "Li et al.", 2020, "SGAS: Sequential Greedy Architecture Search", 24.1
    ),
    "DARTS_MINUS": Paper(
        "Chu et al.",
        2021,
        "DARTS-: Robustly Stepping out of Performance Collapse Without Indicators",
    ),
    "SDARTS_RS": Paper(
        "Chen and Hsieh",
        2020,
        "Stabilizing Differentiable Architecture Search via Perturbation-based Regularization",
        25.6,
        error_confirmed=False,
    ),
    "SDARTS_ADV": Paper(
        "Chen and Hsieh",
        2020,
        "Stabilizing Differentiable Architecture Search via Perturbation-based Regularization",
        25.2,
        error_confirmed=False,
    ),
    "GDAS": Paper(
        "Dong and Yang",
        2019,
        "Searching for A Robust Neural Architecture in Four GPU Hours",
        26.0,
        error_confirmed=False,
        own_network=True,
    ),
    "SNAS_mild": Paper(
        "Xie et al.",
        2019,
        "SNAS: Stochastic Neural Architecture Search",
        27.3,
        own_network=True,
        imagenet_mult_adds=522,
    ),
}
