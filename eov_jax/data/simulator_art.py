"""The simulator's paints. A pixel is a code for a material and its shade, and each sensor has a palette."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8

from eov_jax.data.facts import fill

SHADES = 24
BANK = 256  # the side of a texture, which scenes are cut from
HEADINGS = 24


class Material(NamedTuple):
    dark: tuple[int, int, int]  # the colour of its lowest shade
    light: tuple[int, int, int]
    decibels: tuple[float, float]
    warmth: tuple[int, int]  # 8-bit thermal infrared
    infrared: tuple[float, float, float]  # reflectance: near infrared and two short-wave bands


# Every object is brighter than any ground in SAR and in thermal infrared, and has its own level and colour.
MATERIALS = {
    "water": Material((14, 48, 92), (48, 104, 150), (-29.5, -26), (4, 28), (0.02, 0.01, 0.01)),
    "forest": Material((10, 42, 22), (62, 122, 56), (-18, -12), (88, 130), (0.42, 0.14, 0.06)),
    "farmland": Material((96, 134, 52), (186, 176, 88), (-22.5, -16), (56, 100), (0.34, 0.26, 0.14)),
    "desert": Material((172, 126, 80), (226, 188, 134), (-26, -21), (30, 64), (0.40, 0.52, 0.46)),
    "ship": Material((196, 36, 34), (250, 110, 84), (2.5, 5), (238, 255), (0.20, 0.70, 0.16)),
    "airplane": Material((218, 224, 232), (255, 255, 255), (-7.5, -5.5), (160, 176), (0.85, 0.80, 0.78)),
    "storage_tank": Material((24, 178, 196), (130, 236, 240), (-1, 1), (212, 228), (0.14, 0.30, 0.74)),
    "building": Material((104, 52, 150), (176, 116, 214), (-4.5, -2.5), (186, 202), (0.70, 0.12, 0.55)),
    "clearing": Material((44, 36, 34), (92, 76, 64), (-13, -9), (126, 140), (0.16, 0.22, 0.24)),
}
_CIRCLE = [(np.cos(angle), np.sin(angle)) for angle in np.arange(16) * np.pi / 8]
_WING = [(0.45, 0.26), (0.05, 1), (-0.38, 1), (-0.25, 0.26)]
_HALF_PLANE = [(1, 0.1), (0.8, 0.24), *_WING, (-0.6, 0.22), (-0.8, 0.5), (-1, 0.5)]
_OUTLINES = {
    "ship": [(1, 0), (0.5, 0.42), (-0.85, 0.42), (-1, 0.26), (-1, -0.26), (-0.85, -0.42), (0.5, -0.42)],
    "airplane": _HALF_PLANE + [(x, -y) for x, y in reversed(_HALF_PLANE)],
    "storage_tank": _CIRCLE,
    "building": [(1, 0.8), (-1, 0.8), (-1, -0.8), (1, -0.8)],
    "clearing": [(1, 0.5), (0.3, 0.9), (-0.9, 0.7), (-1, -0.5), (0.1, -0.9), (0.9, -0.6)],
}


class Sprite(NamedTuple):
    outline: Float[np.ndarray, "corners 2"]  # its box starts at the origin
    mask: Bool[np.ndarray, "height width"]
    codes: UInt8[np.ndarray, "height width"]


@cache
def sprite(material: str, side: int, heading: int) -> Sprite:
    """An object whose box has a longer side of `side` pixels."""
    angle = 2 * np.pi * heading / HEADINGS
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    outline = np.array(_OUTLINES[material]) @ turn
    low, extent = outline.min(0), np.ptp(outline, axis=0)
    size = np.round(extent * side / extent.max()).astype(int)
    outline = np.round(4 * (outline - low) / extent * size) / 4  # exact in binary, so it fills alike anywhere
    pixels = np.stack(np.meshgrid(*(np.arange(length) + 0.5 for length in size)), -1)
    along, across = np.moveaxis((pixels / size * extent + low) @ turn.T, -1, 0)
    shade = {
        "ship": np.where((abs(across) < 0.22) & (abs(along + 0.2) < 0.55), 0.9, 0.15),  # a deck
        "airplane": np.where(abs(across) < 0.24, 1.0, 0.3),  # a fuselage
        "storage_tank": np.where(np.hypot(along, across) > 0.72, 0.1, 0.75),  # a rim
        "building": np.where(across > 0, 0.15, 0.8),  # a pitched roof
        "clearing": 0.5 + 0.4 * np.sin(9 * along),  # furrows
    }[material]
    return Sprite(
        outline, fill([outline.ravel().tolist()], (0, 0, int(size[0]), int(size[1]))), _codes(material, shade)
    )


@cache
def texture(material: str) -> UInt8[np.ndarray, "bank bank"]:
    rng = np.random.default_rng(list(MATERIALS).index(material))
    y, x = np.mgrid[:BANK, :BANK]
    broad, fine = _clouds(rng, 14), _clouds(rng, 1.3)
    if material == "water":
        shade = 0.45 + 0.13 * broad + 0.1 * np.sin(1.3 * y + 2 * _clouds(rng, 4))
    elif material == "forest":
        shade = 0.45 + 0.08 * broad + 0.24 * fine
    elif material == "farmland":
        rows = y // 19
        tone, upright = rng.random((2, BANK, BANK))[:, rows, (x + 7 * rows) // 26]
        shade = 0.12 + 0.76 * tone + 0.12 * np.sin(np.pi / 2 * np.where(upright > 0.5, x, y))
    else:
        shade = 0.15 + 0.7 * ((x + 0.6 * y + 7 * broad) / 15 % 1) + 0.03 * fine  # dunes
    return _codes(material, shade)


@cache
def palette(sensor: str) -> np.ndarray:
    """What the sensor measures for each code: 8-bit colour or warmth, SAR power, or six reflectances."""

    def ramp(dark: object, light: object) -> np.ndarray:
        return np.linspace(np.array(dark), np.array(light), SHADES)

    colour = np.concatenate([ramp(one.dark, one.light) for one in MATERIALS.values()])
    if sensor == "sar":
        return 10 ** (np.concatenate([ramp(*one.decibels) for one in MATERIALS.values()]) / 10).astype("f4")
    if sensor == "infrared":
        return np.concatenate([ramp(*one.warmth) for one in MATERIALS.values()]).astype(np.uint8)
    if sensor == "multispectral":
        beyond = np.concatenate(
            [ramp(np.multiply(one.infrared, 0.7), one.infrared) for one in MATERIALS.values()]
        )
        return np.hstack([(colour[:, ::-1] / 255) ** 2.2, beyond]).astype(np.float32)
    # The stand-in for natural pictures is paler and flatter, like a painting of the same scene.
    return (0.88 * colour + 24 if sensor == "natural" else colour).astype(np.uint8)


@cache
def speckle() -> Float[np.ndarray, "bank bank"]:
    """The multiplicative noise of SAR power averaged over six looks."""
    return np.random.default_rng(0).gamma(6, 1 / 6, (BANK, BANK)).astype(np.float32)


def _clouds(rng: np.random.Generator, scale: float) -> Float[np.ndarray, "bank bank"]:
    """Smooth noise of unit variance, with features about `scale` pixels across."""
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(BANK), np.fft.fftfreq(BANK)))
    field = np.fft.ifft2(
        np.fft.fft2(rng.normal(size=(BANK, BANK))) * np.exp(-((4 * scale * frequency) ** 2))
    ).real
    return field / field.std()


def _codes(material: str, shade: np.ndarray) -> UInt8[np.ndarray, "height width"]:
    first = list(MATERIALS).index(material) * SHADES
    return (first + np.clip(shade * SHADES, 0, SHADES - 1)).astype(np.uint8)
