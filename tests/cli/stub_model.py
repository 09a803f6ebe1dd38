"""A stand-in for a model, whose caption states the request and the image that it was given."""

from pathlib import Path
from types import SimpleNamespace

from paracap.common.errors import UserError


def create_model(name):
    Path(name).mkdir()
    Path(name, "config.json").write_text(f'"{name}"')


def format_caption(image, model="first", prompt="", **options):
    settings = "".join(f" {key} {value}" for key, value in sorted(options.items()))
    return f"the model {model} saw {Path(image).read_bytes().hex()}{settings} {prompt}".strip()


def create_loader(before_caption=lambda image: None):
    """Return a replacement for `Captioner.from_pretrained`, which calls `before_caption` for each image."""

    def load_model(model, prompt="", style=None, **_):
        def describe_each(images, batch_size, *, prompts, **decoding):
            for image, own_prompt in zip(images, prompts, strict=True):
                before_caption(image)
                if Path(image).is_file() and Path(image).stat().st_size:
                    options = decoding | ({"style": style} if style else {})
                    text = format_caption(image, Path(model).name, own_prompt.text or prompt, **options)
                    yield SimpleNamespace(text=text, finished=True)
                else:
                    yield UserError(f"Cannot read {image}: damaged.")

        return SimpleNamespace(describe_each=describe_each)

    return load_model
