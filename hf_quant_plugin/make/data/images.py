"""Converting an image of any mode and size to the RGB picture that a viewer would show."""

import numpy as np
from PIL import Image, ImageOps, ImageStat

#: Larger images are shrunk to this many pixels, which is as many as the most generous processors keep.
MAX_PIXELS = 4096 * 4096
#: Processors enlarge the short side to a fixed length, so a longer strip than this would take gigabytes.
MAX_ASPECT_RATIO = 500
#: Ink of at least this brightness would vanish on a white ground.
_WHITE_INK = 240


def as_rgb(image: Image.Image) -> Image.Image:
    """The image upright, in 8-bit RGB and without transparency. Raises ValueError for an extremely narrow one."""
    width, height = image.size
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"it has {width:,} x {height:,} pixels, one side over {MAX_ASPECT_RATIO} times the other")
    if width * height > MAX_PIXELS:
        factor = (MAX_PIXELS / (width * height)) ** 0.5
        image = image.resize((int(width * factor), int(height * factor)), Image.Resampling.BOX)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit_grey(image)
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    return image.convert("RGB")


def _as_8_bit_grey(image: Image.Image) -> Image.Image:
    """A 16-bit, 32-bit or float image scaled to 0..255. Pillow's own conversion clips the values instead."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 65535.0
    else:  # These modes have no fixed range.
        black, white = min(values.min(), 0.0), max(values.max(), 1.0)
    return Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """An RGBA image laid on white, or on black if all that it shows is white."""
    alpha = image.getchannel("A")
    ink = ImageStat.Stat(image.convert("L"), alpha)
    is_white_ink = ink.count[0] > 0 and ink.extrema[0][0] >= _WHITE_INK
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white_ink else "white"), image)
