"""A search's lines in the plan."""

from hvdarts.nas.learning.stages import Stages
from hvdarts.nas.method import Method
from hvdarts.nas.spaces.budget import Budget
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.utils.options import flag_name

LEFT_OUT = "The estimate leaves out the method's own work between epochs."


def _stage_lines(stages: Stages) -> list[str]:
    lines = []
    for number, stage in enumerate(stages.all):
        spec = stages.spec(number, stages.options.first_space)
        words = [f"{stage.epochs} epoch(s)", f"{spec.layers} cells"]
        words += [f"one channel in {spec.partial_channels}"] * (spec.partial_channels > 1)
        words += [f"at most {stage.keep} candidates on an edge"] * bool(stage.keep)
        words += ["from new weights"] * bool(number and stage.afresh)
        lines.append(f"  Stage {number + 1}: {', '.join(words)}")
    return lines * (len(lines) > 1)


def plan_lines(experiment: Experiment, stages: Stages, budget: Budget | None) -> list[str]:
    options, spec, kind = stages.options, experiment.network, stages.hooks.kind
    space, how = options.first_space, "with no α"
    if kind.learns:
        how = f"{'second' if options.unrolled else 'first'} order, from epoch "
        how += f"{options.arch_start_epoch + 1}, Adam at {options.arch_learning_rate:g}"
    code = "".join(f" (#{sha[:8]})" for sha in list(experiment.provenance.method.values())[:1])
    lines = [
        f"Supernet: {spec.network}, width {spec.init_channels}, "
        f"{stages.spec(0, space).layers} cells, {spec.image_size} px, "
        f"{experiment.cost.parameters:,} parameters",
        f"Search: {options.label}{code}, {how}",
        *_stage_lines(stages),
        f"Space: {options.space}, {space.nodes} nodes; candidates {' '.join(space.candidates)}"
        + ", not all on every edge" * bool(options.edges),
        "Its validation images are a part of the training set, and judge the architecture.",
    ]
    if budget:
        limits = ", ".join(f"{flag_name(name)} {x:,.10g}" for name, x in budget.limits.items())
        lines.append(f"Budget: {limits}, for the final network ({budget.outline})")
    if kind.sparse:
        lines.append("Its passes run only some candidates, so no CUDA graph can replay them.")
    hooks = (
        getattr(kind, name) != getattr(Method, name) for name in ("before_epoch", "after_epoch")
    )
    if options.dry_run is not None and any(hooks):
        lines.append(LEFT_OUT)
    return lines
