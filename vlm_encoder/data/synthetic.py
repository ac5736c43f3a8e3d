"""Seeded synthetic images of colored shapes, with captions."""

import math
import random
from dataclasses import dataclass
from itertools import cycle, islice, product

from PIL import Image, ImageDraw

COLORS = {"red": (215, 35, 35), "green": (30, 160, 60), "blue": (35, 80, 220), "yellow": (245, 210, 25)}
# The relative radius of each vertex, at equal angles
SHAPES = {"circle": [1.0] * 64, "square": [1.2] * 4, "triangle": [1.2] * 3, "star": [1.2, 0.5] * 5}
IMAGE_SIZE = 224


@dataclass(frozen=True)
class ShapeImage:
    color: str
    shape: str
    image: Image.Image

    @property
    def caption(self) -> str:
        return f"A {self.color} {self.shape}."


def generate_shape_images(count: int, seed: int) -> list[ShapeImage]:
    """Cycle through every color and shape, with a random position, size, rotation and shade."""
    rng = random.Random(seed)
    shape_images = []
    for color, shape in islice(cycle(product(COLORS, SHAPES)), count):
        image = Image.new("RGB", (2 * IMAGE_SIZE, 2 * IMAGE_SIZE), tuple(rng.randint(225, 255) for _ in range(3)))
        radius = rng.uniform(0.45, 0.7) * IMAGE_SIZE
        x, y = (rng.uniform(1.2 * radius, 2 * IMAGE_SIZE - 1.2 * radius) for _ in range(2))
        scales = SHAPES[shape]
        rotation = rng.uniform(-0.2, 0.2) + (math.pi / 4 if shape == "square" else 0)
        angles = (rotation + 2 * math.pi * index / len(scales) for index in range(len(scales)))
        vertices = [
            (x + radius * scale * math.sin(angle), y - radius * scale * math.cos(angle))
            for scale, angle in zip(scales, angles, strict=True)
        ]
        fill = tuple(min(max(channel + rng.randint(-20, 20), 0), 255) for channel in COLORS[color])
        ImageDraw.Draw(image).polygon(vertices, fill=fill)
        shape_images.append(ShapeImage(color, shape, image.reduce(2)))
    return shape_images
