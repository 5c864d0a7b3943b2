"""Maps the name of each built-in search method to its class, which is in this folder.

The classes are given as strings, so that importing this module does not import torch.
"""

DEFAULT_METHOD, RANDOM_METHOD, USER_METHOD = "gradient", "random", "own"
METHODS = {
    DEFAULT_METHOD: "darts.Darts",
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
TRAINING_FREE_METHODS = (RANDOM_METHOD, "synflow", "naswot", "params")
ALIASES = {"darts": DEFAULT_METHOD, "msr-darts": "stable-rank"}
