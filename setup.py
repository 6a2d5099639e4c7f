import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
PACKAGE = (ROOT / "keras_collators" / "__init__.py").read_text(encoding="utf-8")
COMMAND = "keras_collators_command"

ARROW = ["pyarrow>=21"]
AUDIO = ["soundfile>=0.13", "soxr>=0.5"]
BEAM = ["apache-beam>=2.79"]
NATIVE = ["gigatoken>=0.10,<0.11"]
PEERS = ["transformers>=5,<6", "tokenizers", "datasets>=4", "grain"]
BENCHMARK = [*ARROW, *AUDIO, *PEERS, *NATIVE, "pillow", "tiktoken", "matplotlib", "psutil"]
DOCS = ["sphinx>=8.2"]
TEST = ["jax", "torch==2.13.0", "trl>=1.20", "pytest", "pytest-xdist", "ruff", "mypy"]
TEST += ["pandas", "s3fs", "moto[server]", "megatron-core"]

setup(
    name="keras-collators",
    version=re.search(r'^__version__ = "(.+)"', PACKAGE, re.MULTILINE)[1],
    description="Keras 3 layers that turn text or ids into language-model training batches",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[COMMAND, *find_packages(include=["keras_collators*"], exclude=["*.command"])],
    package_dir={COMMAND: "keras_collators/command"},
    entry_points={"console_scripts": [f"keras-collators = {COMMAND}:main"]},
    package_data={"keras_collators": ["py.typed"]},
    # .ci/lowest.txt pins each of these to its lower bound.
    install_requires=[
        "tensorflow>=2.20,<2.23",
        # Windows has no build of it. There, the tokenizers that need its kernels say so.
        'tensorflow-text>=2.20.1,<2.23; platform_system != "Windows"',
        "keras-nlp>=0.32,<0.33",
        # keras-nlp 0.32 fails to import with keras 3.16, which dropped `get_keras_mask`.
        "keras>=3.15,<3.16",
        "numpy>=2",
        "huggingface_hub>=0.34",
        "fsspec>=2025.3",
        "filelock>=3.16",
        "tqdm>=4.66.3",
        "jinja2>=3.1.6",
        "sentencepiece>=0.2",
        # KerasHub reads the weights of an hf:// preset with it, and doesn't require it.
        "safetensors>=0.4.3",
    ],
    extras_require={
        "arrow": ARROW,
        "audio": [*ARROW, *AUDIO],
        "beam": [*ARROW, *BEAM],
        "docs": DOCS,
        "native": [*ARROW, *NATIVE],
        "test": [*BENCHMARK, *BEAM, *DOCS, *TEST],
        "benchmark": BENCHMARK,
    },
)
