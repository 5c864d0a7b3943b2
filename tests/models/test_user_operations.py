import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hvdarts import infer, train
from hvdarts.benchmarks import plain
from hvdarts.models import ModelError, load_network
from hvdarts.models.build import build_network, check_user_operations, initial_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.ops.operation_state import check_resumable
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import fit_width
from hvdarts.tools import describe, export, report
from tests.models import own_ops
from tests.support import (
    TINY,
    TRAIN,
    as_args,
    checkpoint,
    error_message_of,
    launch_command,
    run,
    train_in_process,
)

OPS = own_ops.__file__
CPU = torch.device("cpu")
HEAD = "import random, torch\nfrom torch import nn\n"


def genotype(*names):
    edges = list(zip(names, (0, 1, 0, 2, 1, 3), strict=False))
    return json.dumps({"normal": edges, "reduce": edges})


CELL = genotype("careless", "skip_connect", "noisy", "blur", "sep_conv_3x3", "careless")


def network_spec(cell, file, **shape):
    arch = resolve_arch(cell, file)
    shape = {"init_channels": 4, "layers": 3, "image_size": 32, "classes": 3} | shape
    return NetworkSpec(name="", cells=arch.cells, operations=arch.operations, **shape)


def write_module(text, name="ops.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(HEAD + text)
    return name


def operation_with_forward(body):
    return (
        "class Op(nn.Module):\n"
        "    def __init__(self, C, stride, affine):\n"
        "        super().__init__(); self.s = stride; self.register_buffer('b', torch.ones(1))\n"
        f"    def forward(self, x): s = self.s; {body}\n"
        "OPS = {'mine': Op}"
    )


def test_logits_and_gradients_are_those_of_plain_pytorch(monkeypatch):
    def operation(name, width, stride, built_in=plain.build_plain_operation):
        if name not in own_ops.OPS:
            return built_in(name, width, stride)
        op = own_ops.OPS[name](width, stride, True)
        op.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
        return op

    monkeypatch.setattr(plain, "build_plain_operation", operation)
    cell = genotype("careless", "skip_connect", "sep_conv_3x3", "blur", "skip_connect", "careless")
    spec = network_spec(cell, OPS, init_channels=48, layers=14, image_size=224, classes=1000)
    theirs, ours = plain.PlainNetwork(spec.cells).double(), build_network(spec).double()
    theirs.auxiliary = torch.nn.Identity()
    pairs = list(
        zip(ours.parameters(), (p for p in theirs.parameters() if p.requires_grad), strict=True)
    )
    for parameter, reference in pairs:
        parameter.data.copy_(reference)
    monkeypatch.setattr(plain.F, "avg_pool2d", last_pool_is_global())
    images = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    logits, expected = ours.to_device(CPU)(images)[0], theirs(images)[0]
    torch.testing.assert_close(logits, expected)
    (logits.square().sum() + expected.square().sum()).backward()
    for parameter, reference in pairs:
        torch.testing.assert_close(parameter.grad, reference.grad)
    torch.testing.assert_close(
        fold_batch_norm(ours).to_device(CPU)(images)[0], theirs.eval()(images)[0]
    )


def last_pool_is_global(pool=torch.nn.functional.avg_pool2d):
    """Return an avg_pool2d whose 7 × 7 pool is global, so that the plain network takes small
    images.
    """
    return lambda x, size, *rest: pool(x, x.shape[2] if size == 7 else size, *rest)


def test_drop_path_skips_a_user_identity_and_checkpointing_repeats_random_numbers():
    cell = build_network(network_spec(genotype("skip_connect", "blur"), OPS)).cells[0]
    older, newer = torch.rand(2, 4, 8, 8), torch.rand(2, 4, 4, 4)
    assert torch.equal(cell(older, newer, torch.zeros(2, 2)), cell.preprocess0(older))
    network, gradients = build_network(network_spec(CELL, OPS)), []
    for network.grad_checkpointing in (False, True):
        torch.manual_seed(0)
        logits, _ = network(torch.randn(4, 3, 32, 32))
        gradients += torch.autograd.grad(logits.square().sum(), network.stem0[0].weight)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 / 0", r"cannot be imported: ZeroDivisionError.*\(line 3\)"),
        ("raise SystemExit(1)", "cannot be imported: SystemExit"),
        ("def (", "cannot be imported: SyntaxError.*line 3"),
        ("import no_such_sibling", "No module named 'no_such_sibling'"),
        ("ops = {}", "lists no operations"),
        ("OPS = {'mine': 3}", "needs a name .* and a function"),
        ("OPS = {'other': print}", "normal edge 0.*unknown operation"),
        ("OPS = {'mine': lambda C, stride: 0}", r"must take \(C, stride, affine\)"),
        ("OPS = {'mine': lambda *_: torch.relu}", "give an nn.Module"),
        ("OPS = {'mine': lambda C, s, a: nn.LazyConv2d(C, 1, s)}", "lazy layer"),
        (
            operation_with_forward("return x"),
            r"stride 2 .* gives \[2, 8, 4, 4\], not .* \[2, 8, 2, 2\]",
        ),
        (operation_with_forward("return x, x"), "gives tuple"),
        (operation_with_forward("return x.nothing"), r"raises AttributeError.*\(line 6\)"),
        (operation_with_forward("return x[..., ::s, ::s] * random.random()"), "Draw with torch"),
        (
            operation_with_forward("self.b = self.b + 1; return x[..., ::s, ::s]"),
            "replaces its buffer b",
        ),
        (
            operation_with_forward("return x[..., ::s, ::s].exp().add_(1)"),
            "the gradient of mine fails",
        ),
    ],
)
def test_a_faulty_operations_file_raises_an_error_that_names_the_fault(text, message):
    with pytest.raises(ModelError, match=f"(?=.*--operations).*{message}"):
        check_user_operations(network_spec(genotype("mine", "mine"), write_module(text)))


def unsaved_operation(init, forward):
    return (
        "import numpy as np\n"
        "class Op(nn.Module):\n"
        "    def __init__(self, C, stride, affine):\n"
        f"        super().__init__(); self.s = stride; {init}\n"
        f"    def forward(self, x): {forward}; return x[..., ::self.s, ::self.s]\n"
        "OPS = {'mine': Op}"
    )


@pytest.mark.parametrize(
    ("init", "forward", "message"),
    [
        ("self.order = np.random.permutation(99)", "x = x", "gives self.order another value"),
        ("self.calls = 0", "self.calls += 1", "changes self.calls"),
        ("self.rng = np.random.default_rng(0)", "self.rng.random()", "changes self.rng"),
        ("self.n = 0", "np.random.default_rng().random()", "draws from the generator"),
    ],
)
def test_an_operation_with_unsaved_state_is_refused(init, forward, message):
    spec = network_spec(genotype("mine", "mine"), write_module(unsaved_operation(init, forward)))
    network = build_network(spec)
    network(torch.randn(2, 3, 32, 32))
    with pytest.raises(ModelError, match=f"--operations .*: mine.* {message}"):
        check_resumable(spec.operations, network)


WRAPPED = """from torch.nn.utils import parametrizations, prune, spectral_norm, weight_norm
class Op(nn.Module):
    def __init__(self, C, stride, affine):
        super().__init__()
        self.conv, self.calls = nn.Conv2d(C, C, 1, stride), []
        self.kept = {}
    def forward(self, x):
        return self.conv(x)
OPS = dict(mine=Op)"""


def check_wrapped_convolution(code):
    spec = network_spec(genotype("mine", "mine"), write_module(WRAPPED.format(code)))
    operation = all_operations(spec.operations)["mine"].build(2, 1, True)
    operation(torch.randn(2, 2, 4, 4))
    check_resumable(spec.operations, operation)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "code",
    [
        "spectral_norm(self.conv)",
        "weight_norm(self.conv)",
        "parametrizations.weight_norm(self.conv)",
        "prune.custom_from_mask(self.conv, 'bias', torch.rand(C) > 0.5)",
        "weight_norm(nn.GRU(C, C), 'weight_hh_l0')",
        "self.conv.register_forward_hook(lambda *args: args[-1] / 2, with_kwargs=True)",
    ],
)
def test_an_operation_may_use_torchs_hooks_and_reparametrisations(code):
    check_wrapped_convolution(code)


def test_a_forward_hook_that_keeps_state_is_refused():
    with pytest.raises(ModelError, match=r"changes self\.calls"):
        check_wrapped_convolution(
            "self.conv.register_forward_hook(lambda *_: self.calls.append(1))"
        )


def test_an_operation_may_initialise_with_numpy_and_fill_a_cache():
    init = "self.w = nn.Parameter(torch.tensor(np.random.rand())); self.shape = None"
    file = write_module(unsaved_operation(init, "self.shape = x.shape"))
    spec = network_spec(genotype("mine", "mine"), file)
    networks = [initial_network(spec, seed, {}, CPU) for seed in (0, 0, 1)]
    first, same, other = ([p.item() for p in net.parameters() if not p.ndim] for net in networks)
    assert first == same and len({*first, *other}) == 2 * len(first) > 2
    networks[0](torch.randn(2, 3, 32, 32))
    check_resumable(spec.operations, networks[0])


def test_an_operation_is_checked_only_at_the_networks_sizes_and_widths():
    file = write_module("OPS = {'mine': lambda C, s, a: nn.Conv2d(C, C, s, s, groups=4)}")
    cell = genotype("mine", "mine")
    with pytest.raises(ModelError, match=r"input of \[1, 8, 7, 7\].*rounding up"):
        measure_cost(build_network(network_spec(cell, file, image_size=56)))
    budget = measure_cost(build_network(network_spec(cell, file, init_channels=24))).mult_adds
    limits = [{"max_mult_adds": budget - n} for n in (0, 1)]
    assert [fit_width(network_spec(cell, file), limit).width for limit in limits] == [24, 20]


def test_each_file_imports_its_own_utils_and_models_and_unloads_them():
    path, networks = list(sys.path), []
    for name, layer in (("a", "nn.MaxPool2d"), ("b", "nn.AvgPool2d")):
        write_module(f"Pool = {layer}", f"{name}/utils.py")
        write_module("from utils import Pool", f"{name}/models/pools.py")  # With no __init__.py.
        ops = "from models.pools import Pool\n"
        ops += "OPS = {'dua_sepc_3x3': lambda C, s, a: Pool(3, s, 1)}"
        spec = network_spec(genotype("dua_sepc_3x3", "none"), write_module(ops, f"{name}/ops.py"))
        networks.append(build_network(spec))
    assert isinstance(networks[0].cells[0]._ops[0], torch.nn.MaxPool2d)
    assert isinstance(networks[1].cells[0]._ops[0], torch.nn.AvgPool2d)
    assert set(spec.operations.code) == {"ops.py", "utils.py", "models/pools.py"}
    assert not {"utils", "models", "models.pools"} & set(sys.modules) and sys.path == path
    with pytest.raises(ModelError, match="unknown operation"):
        resolve_arch(genotype("mine", "none"))


def test_a_rank_with_another_file_is_refused(monkeypatch):
    sent = pickle.dumps(
        network_spec(genotype("mine", "mine"), write_module(operation_with_forward("return x")))
    )
    write_module(operation_with_forward("return -x"), "elsewhere/ops.py")
    monkeypatch.chdir("elsewhere")
    with pytest.raises(ModelError, match="differs from the file that rank 0 read"):
        build_network(pickle.loads(sent))


def test_another_programs_checkpoint_opens_with_its_file():
    file = write_module(
        "class Op(nn.Module):\n"
        "    def __init__(self, C, s, a):\n"
        "        super().__init__()\n"
        "        self.op = nn.Sequential(nn.Conv2d(C, C, 3, s, 1), nn.BatchNorm2d(C))\n"
        "    def forward(self, x): return self.op(x)\n"
        "OPS = {'mine': Op}"
    )
    cell, images = genotype("mine", "max_pool_3x3"), torch.randn(2, 3, 32, 32)
    network = build_network(network_spec(cell, file)).eval()
    assert "cells.0._ops.0.op.1.running_mean" in network.state_dict()
    torch.save(network.state_dict(), "old.pt")
    assert torch.equal(load_network("old.pt", cell, file)(images)[0], network(images)[0])


@pytest.fixture(scope="module")
def user_run(photos, tmp_path_factory):
    """A finished run with user-defined operations: its folder and its other flags."""
    folder = tmp_path_factory.mktemp("own")
    flags = [*TINY, "--arch", CELL, "--data", photos, "--epochs", 1]
    train_in_process(*flags, "--operations", OPS, "--self-test", "--save", folder)
    return folder, flags


def test_a_run_resumes_exactly_and_only_with_the_flag(user_run, capsys):
    whole, flags = user_run[0], [*user_run[1], "--save", "run"]
    shutil.copy(OPS, "own_ops.py")
    train_in_process(*flags, "--operations", "own_ops.py", "--max-steps", 2)
    plan = capsys.readouterr().out
    assert "from own_ops.py" in plan and "skip_connect replace(s) the built-in" in plan
    digest = hashlib.sha256(Path(OPS).read_bytes()).hexdigest()
    assert checkpoint("run")["network"]["operations"]["sha256"] == digest

    Path("own_ops.py").write_text(Path(OPS).read_text() + "open('imported', 'w').close()")
    file = "run/checkpoint.pth.tar"
    for main, *command in (
        (train.main, "--resume", "run", "--data", flags[flags.index("--data") + 1]),
        (train.main, *flags, "--save", "new", "--arch", "run"),
        (infer.main, "--checkpoint", file, "cat.jpg"),
        (describe.main, file),
        (export.main, file, "--output", "x.pt2"),
    ):
        assert "Add --operations own_ops.py" in error_message_of(capsys, main, *command)
    assert report.main(["run"]) == 0 and not Path("imported").exists()

    with pytest.raises(ModelError, match=r"own_ops.py \(was #.*changed"):
        load_network(file, operations="own_ops.py")
    torch.manual_seed(1)
    train_in_process(*flags, "--operations", "own_ops.py", "--accept-changed-code")
    assert "code changed: own_ops.py" in "".join(capsys.readouterr())
    state = checkpoint("run")["state_dict"]
    torch.testing.assert_close(state, checkpoint(whole)["state_dict"], rtol=0, atol=0)
    assert (state["cells.0._ops.0.frozen"] == 0.5).all() and state["cells.0._ops.0.level"] != 0

    Path("own_ops.py").write_text(Path(OPS).read_text().replace("C, C, 3, stride, 1", "C, C, 1"))
    with pytest.raises(ModelError, match=r"does not fit --operations.*conv1.weight"):
        load_network(file, operations="own_ops.py")


def test_operations_flag_is_refused_for_a_run_that_started_without_it(trained, photos, capsys):
    assert "operations" not in checkpoint(trained.parent)["network"]
    with pytest.raises(ModelError, match="has the built-in operations"):
        load_network(trained, operations=OPS)
    shutil.copytree(trained.parent, "run")
    flags = ["--resume", "run", "--data", photos, "--operations", OPS]
    assert "--operations" in error_message_of(capsys, train.main, *flags)


def test_a_network_with_user_operations_is_scored_described_fine_tuned_and_exported(
    user_run, photos, capsys
):
    file, flag = user_run[0] / "checkpoint.pth.tar", ["--operations", OPS]
    scoring = ["--checkpoint", file, "--data", photos, "--fold", "--output", "score.json"]
    assert infer.main(as_args(*scoring, *flag)) == 0
    logged = checkpoint(user_run[0])["progress"]["history"][-1]["val_loss"]
    assert json.loads(Path("score.json").read_text())["loss"] == pytest.approx(logged, rel=1e-4)
    assert describe.main(as_args(file, *flag)) == 0
    assert "Operations: careless, noisy" in capsys.readouterr().out
    train_in_process("--init-from", file, "--data", photos, "--max-steps", 1, "--no-cuda", *flag)
    assert "its classifier too" in capsys.readouterr().out

    images = torch.randn(5, 3, 32, 32)
    expected = load_network(file, operations=OPS)(images)[0]
    assert export.main(as_args(file, "--output", "x.safetensors", *flag)) == 0
    torch.testing.assert_close(load_network("x.safetensors", operations=OPS)(images)[0], expected)


@pytest.mark.slow
def test_a_network_with_user_operations_is_exported_as_onnx_and_pt2(user_run):
    file, images = user_run[0] / "checkpoint.pth.tar", torch.randn(5, 3, 32, 32)
    for name in ("x.onnx", "x.pt2"):
        assert export.main(as_args(file, "--output", name, "--operations", OPS)) == 0
    expected = load_network(file, operations=OPS)(images)[0]
    torch.testing.assert_close(torch.export.load("x.pt2").module()(images), expected)
    (logits,) = export.onnx_session(Path("x.onnx")).run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.tensor(logits), expected)


@pytest.mark.slow
def test_two_ranks_resume_exactly(user_run):
    command = launch_command(2, TRAIN, *user_run[1], "--operations", OPS, "--save")
    for ending in (["whole"], ["run", "--max-steps", 2], ["run"]):
        run([*command, *ending])
    states = (checkpoint(name)["state_dict"] for name in ("run", "whole"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
