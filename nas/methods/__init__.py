"""One file for each paper, and the one table of them. It imports none until it is asked for."""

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
# These train nothing. But for the control, each takes the best of some random cells by a proxy.
DRAWN = (RANDOM, "synflow", "naswot", "params")
ALIASES = {"darts": DEFAULT, "msr-darts": "stable-rank"}
