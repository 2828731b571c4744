import functools
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from user_files import photo

from tallow import InputError
from tallow.jobs.pictures.alpha import enlarged_alpha
from tallow.jobs.pictures.picture import Picture, as_image, in_srgb
from tallow.jobs.pictures.png import write_png
from tallow.jobs.pictures.reading import decoded_size, read_picture
from tallow.jobs.upscale import Task, Upscaling

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = (  # Red and blue change places.
    SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
).replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))


@functools.cache
def upscaler():
    return Upscaling(None, 1 << 30).start(1)


def upscale(source, output=None):
    """The output's path, or the error."""
    output = Path(output or f"out{Path(source).suffix}")
    (outcome,) = upscaler().work([Task(Path(source), output)], lambda files: None)
    assert output.exists() != bool(outcome.error)
    return outcome.error or output


def assert_enlarges(large, small, levels=1.5):
    height, width = small.shape[:2]
    assert large.dtype == small.dtype and large.shape == (2 * height, 2 * width, *small.shape[2:])
    shrunk = large.reshape(height, 2, width, 2, *small.shape[2:]).mean(axis=(1, 3))
    assert np.abs(shrunk - small).mean() < levels * np.iinfo(small.dtype).max / 255


def png(pixels, *chunks, size=None):
    """An unfiltered 16-bit PNG."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBxxx", *(size or (width, height)), 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = [b"IHDR" + header, *chunks, b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


KINDS = {
    "png": "L LA RGB RGBA",
    "tif": "L LA RGB RGBA CMYK",
    "JPG": "L RGB CMYK",
    "webp": "RGB RGBA",
    "bmp": "L RGB",
}


@pytest.mark.parametrize("suffix, mode", [(kind, mode) for kind in KINDS for mode in KINDS[kind].split()])
def test_mode_and_content_survive(suffix, mode):
    as_image(photo(21, 34, len(mode)), mode).save(f"a.{suffix}")
    with Image.open(f"a.{suffix}") as small, Image.open(upscale(f"a.{suffix}")) as large:
        assert (large.format, large.mode) == (small.format, mode)
        assert_enlarges(np.asarray(large), np.asarray(small), 2.5)
        assert decoded_size(Path(f"a.{suffix}")) == np.asarray(small).nbytes


@pytest.mark.parametrize(
    "mode, transparency", [("P", None), ("P", 3), ("1", None), ("L", 128), ("RGB", (1, 2, 3))]
)
def test_palettes_and_colour_keys(mode, transparency):
    pixels = photo(20, 20)
    pixels[:8, :8] = 1, 2, 3
    options = {} if transparency is None else {"transparency": transparency}
    Image.fromarray(pixels).convert(mode).save("a.png", **options)
    wanted = ("L" if mode in "1L" else "RGB") + "A" * bool(options)
    with Image.open("a.png") as image, Image.open(upscale("a.png")) as large:
        np.testing.assert_array_equal(read_picture(Path("a.png")).rows().squeeze(), image.convert(wanted))
        assert large.mode == wanted


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_bit_of_a_deep_png_survives(channels):
    pixels = photo(19, 23, channels, np.uint16)
    Path("a.png").write_bytes(png(pixels))
    picture = read_picture(Path("a.png"))
    np.testing.assert_array_equal(picture.rows(), pixels)
    with open("b.png", "wb") as file:
        write_png(file, picture)
    np.testing.assert_array_equal(read_picture(Path("b.png")).rows(), pixels)
    large = read_picture(upscale("a.png")).rows()
    assert_enlarges(large, pixels)
    assert len(np.unique(large % 257)) > 200


@pytest.mark.parametrize(
    "photometric, channels", [("minisblack", 1), ("rgb", 3), ("rgb", 4), ("separated", 4)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "rowsperstrip": 4},
        {"compression": "zlib", "byteorder": ">"},
        {"tile": (16, 16)},
    ],
    ids=str,
)
def test_every_bit_of_a_deep_tiff_survives(photometric, channels, options):
    pixels = photo(19, 23, channels, np.uint16).squeeze()
    tifffile.imwrite("a.tif", pixels, photometric=photometric, **options)
    np.testing.assert_array_equal(read_picture(Path("a.tif")).rows().squeeze(), pixels)
    assert_enlarges(tifffile.imread(upscale("a.tif")), pixels)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero(dtype, compression):
    pixels = photo(5, 7, 1, dtype)
    tifffile.imwrite("a.tif", pixels[..., 0], photometric="miniswhite", compression=compression)
    np.testing.assert_array_equal(read_picture(Path("a.tif")).colour, ~pixels)


def test_png_of_noise_in_many_bands():
    pixels = np.random.default_rng(0).integers(0, 256, (150, 700, 4), np.uint8)
    file = io.BytesIO()
    write_png(file, Picture(pixels[..., :3], pixels[..., 3]))
    np.testing.assert_array_equal(Image.open(file), pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_pictures_are_turned_upright(orientation, suffix):
    exif = Image.Exif()
    exif.update({274: orientation, 315: "An artist"})
    Image.fromarray(photo(10, 14)).save(f"a.{suffix}", exif=exif)
    with open(f"a.{suffix}", "rb") as file:
        upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert upright.shape[:2] == ((10, 14) if orientation < 5 else (14, 10))
    np.testing.assert_array_equal(read_picture(Path(f"a.{suffix}")).colour, upright)
    with Image.open(upscale(f"a.{suffix}")) as large:
        assert large.size == (2 * upright.shape[1], 2 * upright.shape[0]) and 274 not in large.getexif()
        assert suffix == "tif" or large.getexif()[315] == "An artist"


@pytest.mark.parametrize("orientation, turns", [(3, 2), (6, -1), (8, 1)])
def test_a_deep_tiff_is_turned_upright(orientation, turns):
    pixels = photo(6, 9, 3, np.uint16)
    tifffile.imwrite("a.tif", pixels, extratags=[(274, "H", 1, orientation, True)])
    np.testing.assert_array_equal(read_picture(Path("a.tif")).colour, np.rot90(pixels, turns))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_profile_and_printed_size_survive(suffix):
    Image.fromarray(photo(9, 9)).save("a.png", icc_profile=SWAPPED, dpi=(150, 150))
    with Image.open(upscale("a.png", f"b.{suffix}")) as large:
        assert large.info["icc_profile"] == SWAPPED
        assert suffix == "webp" or round(large.info["dpi"][0]) == 300


def test_colours_are_converted_where_the_format_holds_no_profile():
    Image.new("RGB", (4, 4), (200, 100, 30)).save("a.png", icc_profile=SWAPPED)
    with Image.open(upscale("a.png", "b.bmp")) as large:
        np.testing.assert_allclose(large.getpixel((3, 3)), (30, 100, 200), atol=1)
    Image.new("CMYK", (4, 4), (255, 0, 0, 0)).save("a.tif")
    with Image.open(upscale("a.tif", "b.png")) as large:
        assert large.getpixel((3, 3)) == (0, 255, 255)
    with pytest.raises(InputError, match="ICC profile is damaged"):
        in_srgb(Picture(photo(2, 2), profile=b"nonsense"))


def test_png_gamma_survives():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 55555))
    Image.fromarray(photo(4, 4)).save("a.png", pnginfo=chunks)
    with Image.open(upscale("a.png")) as large:
        assert large.info["gamma"] == 0.55555


def test_black_under_transparency_leaves_no_fringe():
    pixels = np.zeros((24, 24, 4), np.uint8)
    pixels[6:18, 6:18] = 250, 200, 10, 255
    Image.fromarray(pixels).save("a.png")
    large = read_picture(upscale("a.png"))
    assert np.abs(large.colour[large.alpha > 16] - np.array([250, 200, 10])).max() <= 3
    assert (large.alpha[16:32, 16:32] == 255).all() and not large.alpha[:8].any()


def test_alpha_is_enlarged_without_seams():
    alpha = np.random.default_rng(0).integers(0, 256, (300, 5), np.uint8)
    whole = Image.fromarray(alpha.astype(np.float32)).resize((15, 900), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(enlarged_alpha(alpha, 3), np.asarray(whole).clip(0, 255), atol=0.501)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


RGB = Image.fromarray(photo(40, 40))
DEEP = photo(8, 8, 3, np.uint16)
REFUSED = {
    "is empty": (b"", "png"),
    "not a picture": (b"<html>", "png"),
    "of a kind that tallow reads": (saved(RGB, "GIF"), "png"),
    "truncated": (saved(RGB, "JPEG")[:-100], "png"),
    "can't be read": (saved(RGB, "PNG")[:200], "png"),
    "2 frames": (saved(RGB, "WEBP", save_all=True, append_images=[RGB.rotate(90)]), "png"),
    "175,000,000 pixels": (png(DEEP, size=(100_000, 100_000)), "png"),
    "floating-point": (tiff(np.zeros((4, 5), np.float32)), "png"),
    "planar": (tiff(DEEP.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), "png"),
    "transparency": (saved(Image.new("RGBA", (4, 4)), "PNG"), "jpg"),
    "16 bits": (png(DEEP), "webp"),
    "side of 18,000": (saved(Image.new("L", (9000, 1)), "PNG"), "webp"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    data, suffix = REFUSED[cause]
    Path("a.png").write_bytes(data)
    error = upscale("a.png", f"b.{suffix}")
    assert cause in error and "To fix:" in error


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "BMP"])
def test_damaged_files_are_read_or_refused(kind):
    random, refused = np.random.default_rng(0), 0
    for _ in range(40):
        data = np.frombuffer(saved(RGB, kind), np.uint8).copy()
        data[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
        Path("a").write_bytes(data.tobytes())
        try:
            assert read_picture(Path("a")).colour.ndim == 3
        except InputError:
            refused += 1
    assert refused
