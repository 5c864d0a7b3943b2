"""A Triton kernel for colour jitter and normalisation. Each program processes one image.

The data loader draws each image's random jitter values, and passes them in the argument PLANS.
"""

import triton
import triton.language as tl

from hvdarts.models.kernels.device.feature_maps import Block, kernel


@triton.jit
def to_grey(rgb: Block) -> Block:
    return 0.2989 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]


@triton.jit
def blend(rgb: Block, WEIGHTS: Block, mean_grey: Block) -> Block:
    """Return a·rgb + b·grey + c·mean_grey for a block of pixels, clamped to [0, 255].

    `grey` is each pixel's own grey value, and `mean_grey` is the mean over the image. WEIGHTS
    points to a, b and c. Depending on them, this changes brightness, saturation or contrast.
    """
    factor = tl.load(WEIGHTS)
    offset = tl.load(WEIGHTS + 1) * to_grey(rgb) + tl.load(WEIGHTS + 2) * mean_grey
    result = ()
    for i in tl.static_range(3):
        result = result + (tl.minimum(tl.maximum(factor * rgb[i] + offset, 0.0), 255.0),)
    return result


@triton.jit
def hue_ramp(hue: Block) -> Block:
    """Return 0 for |hue| ≤ 1/6, 1 for |hue| ≥ 1/3, and a linear ramp in between.

    This ramp converts a hue to an RGB channel's level. Hue is measured in turns of the colour
    circle.
    """
    return tl.minimum(tl.maximum(6 * tl.abs(hue) - 1, 0.0), 1.0)


@triton.jit
def rotate_hue(rgb: Block, turns: Block) -> Block:
    """Rotate the hue of RGB pixels by `turns`, where 1 is the full colour circle."""
    red, green, blue = rgb
    low = tl.minimum(tl.minimum(red, green), blue)
    chroma = tl.maximum(tl.maximum(tl.maximum(red, green), blue) - low, 1e-6)
    hue_magnitude = ((green + blue - red - low) / chroma + 1) / 6
    hue = tl.where(green < blue, -hue_magnitude, hue_magnitude) + turns
    hue -= tl.floor(hue + 0.5)
    red = low + chroma * (1 - hue_ramp(hue))
    return red, low + chroma * hue_ramp(hue + 1 / 6), low + chroma * hue_ramp(hue - 1 / 6)


@triton.jit
def jitter_pixels(IMAGE: Block, PLAN: Block, m: Block, PIXELS: Block, mean_grey: Block) -> Block:
    """Apply colour jitter to the pixels at indices `m` of IMAGE. PLAN points to the random values.

    Return (jittered pixels, their grey values before the contrast change). The contrast change
    needs `mean_grey`, the mean of those grey values. So the caller runs this once to find the mean,
    and again to get the pixels.
    """
    rgb, grey = (), tl.zeros(m.shape, tl.float32)
    for i in tl.static_range(3):
        rgb = rgb + (tl.load(IMAGE + 3 * m + i, m < PIXELS, 0).to(tl.float32),)
    # PLAN (from `loaders/batches/augment.py`) holds three weights for each of six blends, and then
    # the hue rotation. Each blend changes the brightness, the contrast or the saturation.
    for slot in tl.static_range(6):
        if slot == 3:
            rgb = rotate_hue(rgb, tl.load(PLAN + 18))
        grey = tl.where(tl.load(PLAN + 3 * slot + 2) != 0, to_grey(rgb), grey)
        rgb = blend(rgb, PLAN + 3 * slot, mean_grey)
    return rgb, grey


@kernel
def jitter(
    IMAGES: Block, PLANS: Block, SCALE: Block, SHIFT: Block, OUT: Block, PIXELS: Block,
    COLUMNS: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Apply colour jitter to uint8 NHWC images, and write SCALE·pixel + SHIFT to OUT.

    PLANS has one row of COLUMNS random jitter values for each image.
    """
    first = tl.program_id(0).to(tl.int64) * PIXELS * 3
    image, plan = IMAGES + first, PLANS + tl.program_id(0) * COLUMNS
    # The first loop finds the image's mean grey, which the contrast change in the second needs.
    grey_sums = tl.zeros([BM], tl.float32)
    for start in range(0, PIXELS, BM):  # Pixels past the end are black, and stay so.
        grey_sums += jitter_pixels(image, plan, start + tl.arange(0, BM), PIXELS, 0.0)[1]
    mean_grey = tl.sum(grey_sums, 0) / PIXELS
    for start in range(0, PIXELS, BM):
        m = start + tl.arange(0, BM)
        rgb = jitter_pixels(image, plan, m, PIXELS, mean_grey)[0]
        for i in tl.static_range(3):
            value = rgb[i] * tl.load(SCALE + i) + tl.load(SHIFT + i)
            tl.store(OUT + first + 3 * m + i, value, m < PIXELS)
