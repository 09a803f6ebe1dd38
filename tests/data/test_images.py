import io
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

from paracap.data.image_files import find_missing_images
from paracap.data.images import read_image, read_image_bytes
from paracap.data.records import Record, UnreadableImage
from paracap.inference.sources import open_paths
from tests.image_files import encode_image

WHITE = (255, 255, 255)


def make_noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(make_noise(12, 8), format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for image in (read_image(data), read_image(read_image(data)), read_image(Image.open(io.BytesIO(data)))):
        assert np.array_equal(image, expected)


def test_image_with_corrupt_metadata_is_read():
    assert np.array_equal(
        read_image(encode_image(make_noise(4, 4), "PNG", exif=b"Exif\0\0nonsense")), make_noise(4, 4)
    )


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (Image.new("L", (2, 2), 90), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (2, 2), 1), "PNG", {}, WHITE),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", {}, (255, 0, 0)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", {"icc_profile": b"broken"}, (255, 0, 0)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("LA", (2, 2), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("P", (2, 2), 0), "GIF", {"transparency": 0}, WHITE),
        (Image.new("RGB", (2, 2), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        (Image.new("I;16", (2, 2), 128 * 257), "PNG", {}, (128, 128, 128)),
        (Image.new("I;16", (2, 2), 2056), "TIFF", {}, (128, 128, 128)),
        (Image.new("I;16", (2, 2), 300), "PNG", {"transparency": 300}, WHITE),
        (Image.new("F", (2, 2), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("RGB", (2, 2), "red"), "GIF", {"append_images": [Image.new("RGB", (2, 2))]}, (255, 0, 0)),
    ],
)
def test_every_mode_is_converted_to_rgb(image, format, options, expected):
    assert read_image(encode_image(image, format, **options)).getpixel((0, 0)) == expected


def draw_logo(*colors, outline=None):
    """Return an RGBA image with one 20-pixel square per color on a transparent background."""
    logo = Image.new("RGBA", (40 * len(colors), 40), (0, 0, 0, 0))
    for index, color in enumerate(colors):
        ImageDraw.Draw(logo).rectangle((40 * index + 10, 10, 40 * index + 30, 30), color, outline)
    return logo


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "RGBA"), ("WEBP", "RGBA")]
)
@pytest.mark.parametrize(
    ("logo", "background"),
    [
        (draw_logo("black"), 255),
        (draw_logo("red", "navy"), 255),
        (draw_logo("white", outline="black"), 255),
        (draw_logo("white"), 0),
        (draw_logo("yellow", "#ddd"), 0),
        (draw_logo("white", "red"), 0),
        (draw_logo("white", "black", "black", "black"), 128),
        (draw_logo("black", outline="white"), 255),
    ],
)
def test_a_transparent_logo_gets_a_background_that_contrasts(logo, background, format, mode):
    assert (
        read_image(encode_image(logo.convert(mode), format, lossless=True)).getpixel((0, 0))
        == (background,) * 3
    )


def test_thin_translucent_and_16_bit_light_content_stays_visible():
    line = Image.new("RGBA", (3000, 3000), (255, 255, 255, 0))
    ImageDraw.Draw(line).line((0, 1500, 3000, 1500), "white")
    deep = Image.fromarray(np.pad(np.full((8, 8), 65535, np.uint16), 8))
    for image in (line, draw_logo((255, 255, 255, 100)), encode_image(deep, "PNG", transparency=0)):
        assert np.ptp(read_image(image)) >= 100


def test_an_opaque_alpha_channel_changes_no_pixel():
    assert np.array_equal(read_image(make_noise(8, 8).convert("RGBA")), make_noise(8, 8))


def test_only_large_jpegs_are_decoded_smaller():
    ordinary = encode_image(make_noise(1024, 768), "JPEG")
    assert np.array_equal(read_image(ordinary, size=32), Image.open(io.BytesIO(ordinary)))
    large = encode_image(Image.new("RGB", (4000, 3000)), "JPEG")
    assert read_image(large, size=224).size == (1000, 750)
    assert read_image(large).size == (4000, 3000)


def make_image_header(side):
    """A small PNG whose header gives another size."""
    data = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "none of JPEG"),
        (encode_image(make_noise(64, 64), "JPEG")[:1500], "truncated"),
        (make_image_header(13_000), "150,000,000 pixels"),
        (make_image_header(100_000), "150,000,000 pixels"),
    ],
    ids=["empty", "postscript", "truncated", "large", "huge"],
)
def test_error_names_the_unreadable_file_and_the_cause(tmp_path, data, message):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(UnreadableImage, match=rf"bad\.jpg.*{message}"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("reader", [read_image, read_image_bytes])
def test_a_missing_file(tmp_path, reader):
    with pytest.raises(UnreadableImage, match="no such file"):
        reader(str(tmp_path / "gone.jpg"))


def test_finding_images_and_missing_ones(tmp_path):
    for name in ("b.JPG", "a/c.webp", "a/.d.png", ".git/e.png", "__MACOSX/b.jpg", "notes.txt", "png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert sorted(item.path for item in open_paths([str(tmp_path)])) == [
        str(tmp_path / "a/c.webp"),
        str(tmp_path / "b.JPG"),
    ]
    images = (str(tmp_path / "b.JPG"), str(tmp_path / "gone.jpg"), "https://example.test/a.jpg", b"bytes")
    records = [Record("id", image, ("Text",)) for image in images]
    assert find_missing_images(records) == [records[1]]


def test_real_files_match_their_rgb_versions(shared):
    images = {Path(path).name: read_image(path) for path, *_ in open_paths([str(shared / "images")])}
    twins = [(f"Landscape_{number}.jpg", "Landscape_1.jpg") for number in range(2, 9)]
    twins += [(f"hopper.{suffix}", "hopper.bmp") for suffix in ("avif", "gif", "jpg", "webp")]
    twins += [("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"), ("pil123p.png", "pil123rgba.png")]
    for first, second in twins:
        assert np.abs(np.asarray(images[first], float) - np.asarray(images[second])).mean() < 10, first
    assert 50 < np.mean(images["16bit.cropped.tif"]) < 200
    assert images["transparent.png"].getpixel((0, 0)) == images["transparent.gif"].getpixel((0, 0)) == WHITE


def make_swapped_profile():
    """sRGB with its red and blue primaries exchanged, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("HEIF", "RGB")]
)
def test_icc_profile_is_applied(format, mode):
    image = Image.new("RGB", (16, 16), (204, 51, 0)).convert(mode)
    seen = read_image(encode_image(image, format, icc_profile=make_swapped_profile()))
    assert seen.getpixel((8, 8)) == pytest.approx((0, 51, 204), abs=6)


def test_a_png_with_large_metadata_is_read():
    (notes := PngImagePlugin.PngInfo()).add_text("xmp", "x" * 3_000_000, zip=True)
    assert np.array_equal(read_image(encode_image(make_noise(4, 4), "PNG", pnginfo=notes)), make_noise(4, 4))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole_and_no_shorter_one_is(progressive):
    data = encode_image(make_noise(64, 64), "JPEG", progressive=progressive)
    assert np.array_equal(read_image(data[:-2]), read_image(data))
    for length in range(len(data) // 3, len(data) - 20, 97):
        with suppress(UnreadableImage):  # A progressive file that ends between two scans is a coarser whole.
            read_image(data[:length])
            assert progressive and b"\xff" in data[length - 4 : length + 4]


def test_a_phones_200_megapixel_jpeg_is_read():
    assert read_image(encode_image(Image.new("L", (16320, 12240), 90), "JPEG"), size=224).size == (2040, 1530)
