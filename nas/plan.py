"""Describes a search's supernet, method and space for the summary printed when a run starts."""

from hvdarts.nas.learning.hooks import HookRunner
from hvdarts.nas.learning.stages import SearchStages
from hvdarts.nas.method import Method
from hvdarts.nas.method_settings import declared_settings
from hvdarts.nas.spaces.budget import Budget
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runtime import job_report
from hvdarts.utils.assignments import scalar_text
from hvdarts.utils.options import flag_name

ESTIMATE_CAVEAT = "The estimate leaves out the method's own work between epochs."


def _setting_lines(hooks: HookRunner) -> list[str]:
    """Return a line for each of the method's settings, such as "  weight = 0.3 (default 0.1)"."""
    lines = []
    for name, setting in declared_settings(hooks.method_class).items():
        value = hooks.settings[name]
        default = "" if value == setting.default else f" (default {scalar_text(setting.default)})"
        description = f": {setting.help}" if setting.help else ""
        lines.append(f"  {name} = {scalar_text(value)}{default}{description}")
    return lines


def _stage_lines(stages: SearchStages) -> list[str]:
    """Return a printable line for each stage of a multi-stage search, or [] for one stage."""
    if len(stages.all) == 1:
        return []
    lines = []
    for number, stage in enumerate(stages.all):
        spec = stages.spec(number, stages.options.first_space)
        details = [f"{stage.epochs} epoch(s)", f"{spec.layers} cells"]
        if spec.partial_channels > 1:
            details.append(f"one channel in {spec.partial_channels}")
        if stage.keep:
            details.append(f"at most {stage.keep} candidates on an edge")
        if number and stage.afresh:
            details.append("from new weights")
        lines.append(f"  Stage {number + 1}: {', '.join(details)}")
    return lines


def plan_lines(experiment: Experiment, stages: SearchStages, budget: Budget | None) -> list[str]:
    """Return the lines that a search prints at start-up to describe its setup.

    They cover the supernet, search method, search space, and any limits on size or latency.
    """
    options, spec, method_class = stages.options, experiment.network, stages.hooks.method_class
    space, alpha_training = options.first_space, "with no α"
    if method_class.learns:
        order = "second" if options.unrolled else "first"
        alpha_training = (
            f"α is trained from epoch {options.arch_start_epoch + 1} by Adam, with learning rate "
            f"{options.arch_learning_rate:g} and the {order}-order gradient"
        )
    code_hash = "".join(f" (#{sha[:8]})" for sha in list(experiment.provenance.method.values())[:1])
    lines = [
        f"Supernet: {spec.network}, width {spec.init_channels}, "
        f"{stages.spec(0, space).layers} cells, {spec.image_size} px, "
        f"{experiment.cost.parameters:,} parameters",
        f"Search: {options.label}{code_hash}, {alpha_training}",
        *_setting_lines(stages.hooks),
        *_stage_lines(stages),
        f"Space: {options.space}, {space.nodes} nodes; candidates {' '.join(space.candidates)}"
        + (", not all on every edge" if options.edges else ""),
        "The search's validation images are held out from the training set.",
    ]
    if budget:
        limits = ", ".join(
            f"{flag_name(name)} {limit:,.10g}" for name, limit in budget.limits.items()
        )
        lines.append(f"Budget: {limits}, for the final network ({budget.network_summary})")
        if budget.search_width:
            lines.append("  That width suits a typical cell. The search ends by fitting it again.")
    if stages.hooks.cuda_graph_obstacle:
        lines.append(f"CUDA graphs are off, since this method {stages.hooks.cuda_graph_obstacle}.")
    overridden = (
        getattr(method_class, name) != getattr(Method, name)
        for name in ("before_epoch", "after_epoch")
    )
    if options.dry_run is not None and any(overridden):
        lines.append(ESTIMATE_CAVEAT)
        job_report.record_caveat(ESTIMATE_CAVEAT)
    return lines
