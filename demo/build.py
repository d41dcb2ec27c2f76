"""Render demo/images.zip from Iconify's emoji packages. demo/README.md has the commands."""

import io
import json
import sys
import zipfile
from pathlib import Path

import resvg_py
from PIL import Image

STYLES = {
    "flat": ["twemoji", "fluent-emoji-flat", "emojione"],
    "shaded": ["noto", "noto-v1", "fluent-emoji"],
    "outlined": ["openmoji", "streamline-emojis"],
    "ink": ["fluent-emoji-high-contrast", "emojione-monotone"],
}
CLASSES = """
airplane alarm-clock ambulance anchor ant avocado baby-bottle backpack balloon banana baseball
basketball bat bathtub bear bed bell bicycle bomb bread briefcase bus butterfly cactus camel
camera candle candy carrot castle cat cherries chipmunk christmas-tree cookie cow crab crocodile
crown deer dog dolphin door doughnut dress drum duck eagle elephant ferris-wheel fire-engine
flashlight floppy-disk fox french-fries frog ghost goat gorilla graduation-cap grapes guitar
hamburger hammer helicopter honeybee horse jeans key koala laptop lemon light-bulb lion lipstick
lizard locomotive microphone microscope monkey motorcycle mushroom necktie octopus owl palm-tree
panda paperclip peach pear penguin pig pineapple pizza rabbit radio rocket rooster rose sailboat
saxophone scissors shark snail snake snowman strawberry syringe telescope television tent tiger
toilet tractor trumpet turtle umbrella violin watch wrench
""".split()


def render_icon(icon_set: dict, name: str) -> bytes:
    parent = icon_set.get("aliases", {}).get(name, {}).get("parent", name)
    icon = icon_set | icon_set["icons"][parent]
    view_box = " ".join(str(icon.get(key, 0)) for key in ("left", "top", "width", "height"))
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{view_box}">{icon["body"]}</svg>'
    png = resvg_py.svg_to_bytes(svg, width=144, height=144, background="white")
    canvas = Image.new("RGB", (160, 160), "white")
    canvas.paste(Image.open(io.BytesIO(png)), (8, 8))
    canvas.save(file := io.BytesIO(), "WEBP", quality=50, method=6)
    return file.getvalue()


def build_archive(package_directory: Path, output_file: Path, classes: list[str]) -> None:
    with zipfile.ZipFile(output_file, "w") as archive:
        for style, set_names in STYLES.items():
            for set_name in set_names:
                icon_set = json.loads((package_directory / set_name / "icons.json").read_bytes())
                for name in classes:
                    if name in icon_set["icons"] or name in icon_set.get("aliases", {}):
                        member = zipfile.ZipInfo(f"{style}/{name}/{set_name}.webp")
                        archive.writestr(member, render_icon(icon_set, name))


if __name__ == "__main__":
    build_archive(Path(sys.argv[1]), Path(__file__).with_name("images.zip"), CLASSES)
