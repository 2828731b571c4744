import functools
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from user_files import cli, photo, text_model

from tallow import InputError
from tallow.batch.upscale import UpscaleTask, Upscaling
from tallow.samples.pictures.alpha import enlarged_alpha
from tallow.samples.pictures.picture import Picture, as_image, in_srgb
from tallow.samples.pictures.png import write_png
from tallow.samples.pictures.reading import decoded_size, read_picture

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
    (outcome,) = upscaler().work([UpscaleTask(Path(source), output)], lambda files: None)
    assert output.exists() != bool(outcome.error)
    return outcome.error or output


def assert_enlarges(large, small, levels=1.5):
    height, width = small.shape[:2]
    assert large.dtype == small.dtype and large.shape == (2 * height, 2 * width, *small.shape[2:])
    shrunk = large.reshape(height, 2, width, 2, *small.shape[2:]).mean(axis=(1, 3))
    assert np.abs(shrunk - small).mean() < levels * np.iinfo(small.dtype).max / 255


def png(pixels, *chunks, size=None, bits=16):
    """An unfiltered PNG, whose rows are given as 16-bit words."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBxxx", *(size or (width, height)), bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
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


@pytest.mark.parametrize("bits, word", [(2, 0b00011011 << 8), (4, 0x0123)])
def test_the_colour_key_of_a_grey_png_of_few_bits(bits, word):
    Path("a.png").write_bytes(png(np.uint16([[[word]]]), b"tRNS\0\1", size=(16 // bits, 1), bits=bits))
    assert read_picture(Path("a.png")).alpha[0, :4].tolist() == [255, 0, 255, 255]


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


def camera_exif(order):
    """Its MakerNote holds an offset from the start of the EXIF, as Canon's and Sony's do."""

    def directory(following, *entries):
        packed = b"".join(struct.pack(f"{order}HHI", *entry[:3]) + entry[3] for entry in entries)
        return struct.pack(f"{order}H", len(entries)) + packed + number(following)

    def number(value, kind="I"):
        return struct.pack(order + kind, value).ljust(4, b"\0")

    parts = {
        0: {"<": b"II*\0", ">": b"MM\0*"}[order] + number(8),
        8: directory(200, (271, 2, 4, b"Cam\0"), (274, 3, 1, number(6, "H")), (34665, 4, 1, number(60))),
        60: directory(0, (37500, 7, 40, number(120)), (40962, 4, 1, number(14)), (42036, 2, 4, b"f/2\0")),
        120: directory(0, (6, 2, 8, number(150))),
        150: b"serial!\0",
        200: directory(0, (513, 4, 1, number(240)), (514, 4, 1, number(9))),
        240: b"thumbnail",
    }
    return b"Exif\0\0" + functools.reduce(lambda data, at: data.ljust(at, b"\0") + parts[at], parts, b"")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("source, output", [("jpg", "jpg"), ("jpg", "png"), ("png", "webp"), ("webp", "jpg")])
def test_a_maker_note_survives_with_its_offsets(order, source, output):
    Image.fromarray(photo(10, 14)).save(f"a.{source}", exif=camera_exif(order))
    with Image.open(upscale(f"a.{source}", f"b.{output}")) as large:
        exif, data = large.getexif(), large.info["exif"].removeprefix(b"Exif\0\0")
        assert large.size == (20, 28) and set(exif) == {271, 34665} and exif[271] == "Cam"
        photo_tags = exif.get_ifd(34665)
    assert set(photo_tags) == {37500, 42036} and photo_tags[42036] == "f/2"
    (offset,) = struct.unpack_from(f"{order}I", photo_tags[37500], 10)
    assert data[offset : offset + 7] == b"serial!" and b"thumbnail" not in data


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_costs_no_picture():
    random, sound = np.random.default_rng(0), np.frombuffer(camera_exif("<"), np.uint8)
    for _ in range(60):
        exif = sound[: random.integers(20, 300)].copy()
        exif[random.integers(6, len(exif), 3)] = random.integers(0, 256, 3)
        Image.new("L", (4, 4), 7).save("a.png", exif=exif.tobytes())
        picture = read_picture(Path("a.png"))
        assert (picture.colour == 7).all() and len(picture.exif) in (0, len(exif))


def test_exif_too_long_for_jpeg_is_mentioned():
    exif = Image.Exif()
    exif[270] = "long " * 14_000
    Image.new("L", (4, 4)).save("a.png", exif=exif)
    assert "EXIF is left out" in cli("upscale", "a.png", "-o", "b.jpg")
    with Image.open(upscale("a.png")) as large:
        assert large.getexif()[270] == exif[270]


DOTS = np.uint8(255 * (np.indices((48, 48)) // 2 % 2).prod(0))


@pytest.mark.parametrize(
    "mode, suffix", [("RGB", "jpg"), ("RGB", "webp"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif")]
)
def test_grey_stays_grey_however_it_is_stored(mode, suffix):
    Image.fromarray(DOTS).convert("RGB").convert(mode).save(f"a.{suffix}")
    assert np.ptp(read_picture(upscale(f"a.{suffix}", "b.tif")).colour[..., :3], axis=2).max() <= 1


def test_grey_beside_colour_stays_grey():
    pixels = np.dstack([DOTS] * 3)
    Image.fromarray(DOTS).save("grey.png")
    pixels[:8, :8] = 200, 30, 30
    Image.fromarray(pixels).save("a.png")
    large = read_picture(upscale("a.png")).colour
    np.testing.assert_allclose(large[2:10, 2:10].mean(axis=(0, 1)), (200, 30, 30), atol=8)
    assert not np.ptp(large[20:], axis=2).any()
    np.testing.assert_allclose(large[40:, :, :1], read_picture(upscale("grey.png")).colour[40:], atol=1)


@pytest.mark.parametrize("scale, channels", [(2, [60, 60, 60]), (1, [90, 60, 30])])
def test_another_network_tints_grey_only_if_it_does_not_enlarge(scale, channels):
    graph = '(float[1, 3, h, w] x) => (float[1, 3, a, b] y) { t = Mul(x, tint)  y = Resize(t, "", scales) }'
    weights = {"tint": np.float32([1.5, 1, 0.5]).reshape(3, 1, 1), "scales": np.float32([1, 1, scale, scale])}
    onnx.save(text_model(graph, **weights), "m.onnx")
    Image.new("RGB", (5, 5), (60, 60, 60)).save("a.png")
    cli("upscale", "a.png", "-o", "b.png", "--model", "m.onnx")
    assert (read_picture(Path("b.png")).colour == channels).all()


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
    "signed samples": (tiff(np.int8([[-100, 0, 100]])), "png"),
    "has signed": (tiff(np.int16([[-100, 0, 100]])), "png"),
    "separate planes": (
        tiff(
            photo(2, 4, 4),
            photometric="minisblack",
            extrasamples=[2],
            planarconfig="separate",
            compression="zlib",
        ),
        "png",
    ),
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
