"""The table of built-in search methods, each of which has a file in this folder.

The table names its classes as text, so that reading it does not import torch.
"""

DEFAULT, RANDOM, OWN = "gradient", "random", "own"
METHODS = {
    DEFAULT: "darts.Darts",
    "stable-rank": "msr_darts.MsrDarts",
    "drnas": "drnas.DrNas",
    "pdarts": "pdarts.PDarts",
    "darts-pt": "darts_pt.DartsPt",
    "gdas": "gdas.Gdas",
    "fair-darts": "fair_darts.FairDarts",
    "sdarts": "sdarts.SDarts",
    "darts-minus": "darts_minus.DartsMinus",
    "rsps": "rsps.Rsps",
}
# These train nothing. "random" samples one cell; the others rank several by a zero-cost proxy.
DRAWN = (RANDOM, "synflow", "naswot", "params")
ALIASES = {"darts": DEFAULT, "msr-darts": "stable-rank"}
