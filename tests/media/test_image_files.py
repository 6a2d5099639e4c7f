"""Each kind of file gives the pixels that Pillow reads from it, or a fault that says why not."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import keras_collators as kc
from keras_collators.media import image_values

HEIGHT, WIDTH = 18, 27
LEVELS = {"do_rescale": False, "do_normalize": False}


def noise(mode="RGB", height=HEIGHT, width=WIDTH):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 4), np.uint8)
    image = Image.fromarray(pixels)
    return image.convert("RGB").quantize(50) if mode == "P" else image.convert(mode)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def upright_on_white(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def exif(orientation, order="<"):
    tags = Image.Exif()
    tags.endian = order
    tags.update({0x010F: "A maker", 0x0112: orientation})
    return tags.tobytes()


def with_text(keyword, text, add=PngImagePlugin.PngInfo.add_text, **options):
    chunks = PngImagePlugin.PngInfo()
    add(chunks, keyword, text, **options)
    return saved(noise(), pnginfo=chunks)


def patched(file, start, new):
    return file[:start] + new + file[start + len(new) :]


def with_thumbnail(file):
    """A JPEG of another size and orientation, inside a segment of the file."""
    inner = saved(noise(height=3, width=2), "JPEG", exif=exif(3))
    return file[:2] + b"\xff\xed" + struct.pack(">H", len(inner) + 2) + inner + file[2:]


def animation(format, **options):
    frames = [noise("P"), noise("P").rotate(180)]
    return saved(frames[0], format, save_all=True, append_images=frames[1:], **options)


FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP")
PLAIN = {format: saved(noise(), format) for format in FORMATS}
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
PROFILE = f"\nexif\n{len(exif(8)):8}\n{exif(8)[:20].hex()}\n{exif(8)[20:].hex()}\n"
PALETTE_BMP, KEYED = saved(noise("P"), "BMP"), noise().getpixel((1, 1))
ADD_ITXT = PngImagePlugin.PngInfo.add_itxt
FILES = {
    **PLAIN,
    **{f"{mode} PNG": saved(noise(mode)) for mode in ("1", "L", "LA", "P", "RGBA")},
    **{f"{mode} JPEG": saved(noise(mode), "JPEG") for mode in ("L", "CMYK")},
    **{f"{mode} BMP": saved(noise(mode), "BMP") for mode in ("1", "L", "P", "RGBA")},
    **{f"animated {format}": animation(format) for format in ("GIF", "PNG", "WebP")},
    **{f"JPEG turned {code}": saved(noise(), "JPEG", exif=exif(code)) for code in range(10)},
    **{f"{format} turned": saved(noise(), format, exif=exif(6, ">")) for format in FORMATS[:3]},
    **{f"{format} with XMP": saved(noise(), format, xmp=XMP.encode()) for format in FORMATS[:3:2]},
    "PNG with XMP": with_text("XML:com.adobe.xmp", XMP, ADD_ITXT, lang="en"),
    "PNG with packed XMP": with_text("XML:com.adobe.xmp", XMP, ADD_ITXT, zip=True),
    "ImageMagick's PNG": with_text("Raw profile type exif", PROFILE),
    "ImageMagick's packed PNG": with_text("Raw profile type exif", PROFILE, zip=True),
    "progressive JPEG": saved(noise(), "JPEG", progressive=True, subsampling=0),
    "JPEG with a thumbnail": with_thumbnail(saved(noise(), "JPEG", exif=exif(6))),
    "JPEG with a second image": saved(noise(), "MPO", save_all=True, append_images=[noise("L")]),
    "JPEG with a video after it": PLAIN["JPEG"] + b"\0\0\0\x18ftypmp42",
    "PNG with a clear colour": saved(noise(), transparency=KEYED),
    "1-bit PNG with a clear colour": saved(noise("1"), transparency=0),
    "PNG with a clear palette": saved(noise("P"), transparency=bytes(range(0, 250, 5))),
    "GIF with a clear colour": saved(noise("P"), "GIF", transparency=3, comment="x" * 600),
    "WebP with alpha": saved(noise("RGBA"), "WebP"),
    "lossless WebP": saved(noise("RGBA"), "WebP", lossless=True),
    "BMP from the top": patched(PLAIN["BMP"], 22, struct.pack("<i", -HEIGHT)),
    "BMP that forgets its palette": patched(PALETTE_BMP, 10, struct.pack("<I", 54)),
    "BMP without its last padding": PALETTE_BMP[:-1],
    "one pixel": saved(noise(height=1, width=1)),
    "one row": saved(noise(height=1, width=300)),
}
FAULTS = {
    "is empty": b"",
    **{f"{name} file that is truncated": file[:-150] for name, file in PLAIN.items()},
    "truncated or damaged": PLAIN["PNG"][:14],
    "is a TIFF file": saved(noise(), "TIFF"),
    "is a HEIC file": b"\0\0\0\x18ftypheic\0\0\0\0",
    "is an SVG file": b'<?xml version="1.0"?>\n<svg/>',
    "is an HTML page": b"<!DOCTYPE html><title>404</title>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is the text 'photos/cat.jpg'": b"photos/cat.jpg",
    "no valid base64": b"data:image/png;base64,!!",
    "compressed or unusual BMP": patched(PALETTE_BMP, 30, b"\1"),
    "is 101 x 100 pixels, over max_pixels=10000": saved(Image.new("L", (101, 100)), "JPEG"),
    "is 60000 x 60000 pixels": patched(PLAIN["PNG"], 16, struct.pack(">II", 60000, 60000)),
}


@pytest.fixture(scope="module")
def processor():
    return kc.ImageProcessor((HEIGHT, WIDTH), max_pixels=10_000, **LEVELS)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_pillows_pixels(processor, name):
    expected = upright_on_white(FILES[name]).resize((WIDTH, HEIGHT), Image.BILINEAR)
    np.testing.assert_allclose(processor(FILES[name]), expected, atol=1)


def test_formats_mix_in_a_batch(processor):
    files = list(FILES.values())
    np.testing.assert_array_equal(processor(files), [processor(file) for file in files])
    assert processor.check(files).numpy().tolist() == files


def test_sixteen_bits_are_scaled_where_pillow_would_clip_them(processor):
    levels = np.random.default_rng(0).integers(0, 2**16, (HEIGHT, WIDTH), np.uint16)
    image, key = Image.fromarray(levels), int(levels[0, 0])
    plain, keyed = processor([saved(image), saved(image, transparency=key)]).numpy()[..., 1]
    np.testing.assert_allclose(plain, levels / 257, atol=1)
    np.testing.assert_allclose(keyed, np.where(levels == key, 255, levels / 257), atol=1)


def test_damaged_text_does_not_fail_its_png(processor):
    body = b"zTXtRaw profile type exif\0\0not zlib"
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    file = PLAIN["PNG"][:33] + chunk + PLAIN["PNG"][33:]
    np.testing.assert_array_equal(processor(file), noise())


def test_each_bad_file_has_its_own_fault(processor):
    good, *faults = processor.faults([PLAIN["JPEG"], *FAULTS.values()]).numpy()
    assert good == b""
    for expected, fault in zip(FAULTS, faults, strict=True):
        assert expected in fault.decode()


@pytest.mark.parametrize("cause", FAULTS)
def test_an_error_names_the_bad_file(processor, cause):
    files, names = [PLAIN["PNG"], FAULTS[cause]], ["good.png", "bad.png"]
    for method in (processor.check, processor.features):
        with pytest.raises(ValueError, match=f"bad.png .*{cause.removeprefix('is ')}"):
            method(files, names)


URL = "data:image/png;base64," + base64.encodebytes(PLAIN["PNG"]).decode()
FORMS = [PLAIN["PNG"], {"bytes": PLAIN["PNG"], "path": None}, URL, noise(), np.asarray(noise())]


@pytest.mark.parametrize("value", FORMS, ids=["bytes", "struct", "URL", "PIL", "array"])
def test_the_form_of_an_image_changes_nothing(processor, value):
    np.testing.assert_array_equal(Image.open(io.BytesIO(image_values.encoded(value))), noise())
    np.testing.assert_array_equal(processor(value), noise())
    np.testing.assert_array_equal(processor([value, value]), [noise()] * 2)
    for batch in ({"image": [value]}, [{"image": value}]):
        np.testing.assert_array_equal(processor(batch)["pixel_values"], [noise()])


@pytest.mark.parametrize("name", ["JPEG turned 6", "CMYK JPEG", "GIF with a clear colour"])
def test_an_open_image_equals_its_file(processor, name):
    opened = Image.open(io.BytesIO(FILES[name]))
    np.testing.assert_allclose(processor(opened), processor(FILES[name]), atol=1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cat.jpg", "No path or web address"),
        ({"bytes": None, "path": "cat.jpg"}, "cat.jpg"),
        (np.zeros((4, 4, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "must be uint8"),
        (Image.new("F", (2, 2)), "which value is white"),
    ],
)
def test_what_is_no_image_is_refused(processor, value, message):
    for function in (image_values.encoded, processor):
        with pytest.raises(ValueError, match=message):
            function(value)


@pytest.mark.parametrize("mask", ["vision_mask", "prompt_vision_mask"])
def test_an_empty_string_is_a_free_slot_only_beside_a_mask(processor, mask):
    slots = np.array([[PLAIN["PNG"], b""], [b"", b""]], object)
    expected = np.zeros((2, 2, HEIGHT, WIDTH, 3))
    expected[0, 0] = noise()
    batch = processor({"images": slots, mask: [[1], [0]]})
    np.testing.assert_array_equal(batch["pixel_values"], expected)
    with pytest.raises(ValueError, match="image 1 is empty"):
        processor({"images": slots})
    with pytest.raises(ValueError, match="cat.jpg is empty"):
        processor({"images": [[{"bytes": None, "path": "cat.jpg"}]], mask: [[1]]})


def test_rows_may_have_any_number_of_images(processor):
    for rows, counts in (([[noise()] * 2, None, []], [2, 0, 0]), ([[], [], []], [0, 0, 0])):
        batch = processor({"images": rows, "label": [4, 5, 6]})
        assert sorted(batch) == ["label", "pixel_values"]
        assert batch["pixel_values"].row_lengths().numpy().tolist() == counts
