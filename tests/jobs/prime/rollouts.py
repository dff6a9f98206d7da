"""What the policy is shown: each kind of prompt, and the kinds of each step."""

from PIL import Image, ImageDraw

from tests.support.vllm_images import data_url, encoded, page, photo

CONTEXT = 400  # tokens. An image may have 256.


def _png(image, **options):
    return data_url(encoded(image, **options))


def _rotated(seed):
    exif = Image.Exif()
    exif[0x0112] = 6
    return data_url(encoded(photo(96, 160, seed), "JPEG", exif=exif), "jpeg")


def _disc(mode, seed, **options):
    image = Image.new(mode, (128, 128))
    ImageDraw.Draw(image).ellipse((20 + seed, 20, 100, 100), fill="red")
    return _png(image, **options)


def _squares(seed):
    return [_png(photo(512, 512, 10 * seed + number)) for number in range(4)]


# From a step's number to a prompt's images. vLLM shrinks the squares to a size that has two grids on stock.
KINDS = {
    "text": lambda seed: [],
    "spelled": lambda seed: [],  # its text has an <image> token
    "healthy": lambda seed: [_png(photo(96, 160, 0))],  # the same in every step, so that stale features would show
    "mixed": lambda seed: [_png(photo(64, 192, seed)), _png(photo(160, 96, seed)), _png(photo(128, 128, seed))],
    "rotated": lambda seed: [_rotated(seed)],
    "transparent": lambda seed: [_disc("RGBA", seed)],
    "color-key": lambda seed: [_disc("RGB", seed, transparency=(0, 0, 0))],
    "page": lambda seed: [_png(page(100, 150, f"step {seed}"))],
    "shrunk": _squares,
    "seen-shrunk": lambda seed: _squares(seed - 1)[:1],  # vLLM's cache still has it at the last step's size
}

# A bar divides a step's prompts between two ranks. Without one, Prime-RL's packer does.
STEPS = [
    list(KINDS),
    ["text", "|", "seen-shrunk"],
    ["healthy", "rotated", "transparent", "color-key", "page"],
    ["text", "spelled"],
    ["shrunk", "text", "mixed"],
    ["seen-shrunk", "healthy", "rotated", "mixed", "text"],
    ["mixed", "healthy", "|", "text"],
    list(KINDS),
]
