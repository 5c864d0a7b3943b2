"""Score a checkpoint on labelled data, or label images with it. It also runs under horovodrun.

python infer.py --checkpoint runs/x/model_best.pth.tar --data /imagenet --output score.json
python infer.py --checkpoint runs/x/model_best.pth.tar --data photos --output review.html
python infer.py --checkpoint runs/x/model_best.pth.tar cat.jpg album/ --output labels.csv
"""

import os
import sys
from dataclasses import replace

from hvdarts.inference.options import RETIRED, REVIEW_SUFFIXES, InferOptions
from hvdarts.runtime.exits import SharedError, parse_flags, run_command
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.options import OptionParser


def check_mode(options: InferOptions, images: list[str]) -> None:
    """Raise a SharedError if the flags mix infer.py's two modes, scoring and labelling images.

    The --output and --features files must also have suffixes that suit the mode.
    """
    labelled = options.data or options.val_dir
    if images and (labelled or options.per_class):
        raise SharedError("Give images to label, or --data (and --per-class) to score; not both.")
    if images and (options.split != "val" or options.classes is not None):
        raise SharedError("--split and --classes are for scoring --data. Leave them out here.")
    if options.features and not images:
        raise SharedError(
            "--features is for images. Name them, or their folder, in place of --data."
        )
    suffixes = (".csv", ".jsonl") if images else (".json", *REVIEW_SUFFIXES)
    if options.output and not options.output.lower().endswith(suffixes):
        hint = " For a review page, give labelled images as --data." if images else ""
        raise SharedError(
            f"--output {options.output} must end in {' or '.join(suffixes)} here.{hint}"
        )
    if options.features and not options.features.endswith(".npy"):
        raise SharedError(f"--features {options.features} must end in .npy.")


def infer(options: InferOptions, images: list[str], watchdog: Watchdog) -> int:
    """Predict labels for `images` with the network in --checkpoint, and return the exit code.

    If `images` is empty, score that network on a labelled data set instead.
    """
    # Imported here because torch takes seconds to load, and --help should not.
    from hvdarts.exchange.joining import join_world
    from hvdarts.inference.predicting import predict
    from hvdarts.inference.scoring import score_checkpoint
    from hvdarts.inference.session import InferenceContext, output_files, read_for_inference
    from hvdarts.runfolder.log import Log
    from hvdarts.runtime.machine import configure_machine
    from hvdarts.runtime.rank_errors import run_on_rank_0

    world = join_world(*watchdog.limits)
    for output in output_files(options, images).values():
        run_on_rank_0(world, output.check)
    trained = run_on_rank_0(world, lambda: read_for_inference(options))
    if not (images or options.data or options.val_dir):
        # A run on the embedded sample is scored on it.
        is_demo = trained.stored_option("recipe", "") == "demo"
        on_sample = is_demo and not trained.stored_option("data", "")
        options = replace(options, data=None if on_sample else os.environ.get("HVDARTS_DATA"))
        if not (on_sample or options.data):
            raise SharedError("Give --data to score the checkpoint, or images to label.")
    log = Log(world.is_main, world.launched, has_file=False)
    session = InferenceContext(
        options, trained, world, configure_machine(options, world), watchdog, log
    )
    for warning in session.machine.warnings:
        log.warn(warning)
    if images:
        return predict(session, images)
    score_checkpoint(session)
    return 0


def main(argv: list[str] | None = None) -> int:
    def command() -> int:
        parser = OptionParser(
            InferOptions, "infer.py", __doc__, RETIRED, positional="IMAGE|FOLDER|LIST.txt ..."
        )
        flags = parse_flags(parser, argv)
        images, options = flags.pop("words"), InferOptions(**flags)
        check_mode(options, images)
        with Watchdog(options.timeout, options.start_timeout) as watchdog:
            return infer(options, images, watchdog)

    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
