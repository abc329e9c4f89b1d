"""Python and native callables for `benchmarks.python_gate`. It copies them to a project as source, and edits that.

Each is a module whose `create_model()` returns the callable. REPEATS and SIZE scale its calls and its data.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PythonWorkload:
    name: str
    source: str
    hot_call: str
    """The expression that takes most of the time."""
    slower_code: tuple[str, str]
    """A replacement that costs more without repeating a line. AMOUNT sizes it."""


def _build_source(imports, data, body):
    return f"""{imports}

REPEATS = 50
SIZE = 1
AMOUNT = 0


def process(item, state):
{body}


def create_model():
{data}

    def predict():
        results = []
        for index in range(REPEATS):
            results.append(process(items[index % len(items)], state))
        return len(results)

    return predict
"""


_WORDS = """    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=generator.randint(2, 9))) for _ in range(500)]
    items = [" ".join(generator.choices(words, k={count} * SIZE)) for _ in range(5)]
"""
_GENERATOR = "    generator = np.random.default_rng(0)\n"

TUNING = [
    PythonWorkload(
        "json",
        _build_source(
            "import json",
            '    items, state = [[{"id": number, "score": number / 7} for number in range(120 * SIZE)]], None',
            "    text = json.dumps(item)\n    return json.loads(text)",
        ),
        "json.dumps(item)",
        ("    return json", "    json.dumps(item[:AMOUNT], sort_keys=True)\n    return json"),
    ),
    PythonWorkload(
        "fft",
        _build_source(
            "import numpy as np",
            _GENERATOR + '    items, state = [generator.random(16384 * SIZE, "f")], None',
            "    spectrum = np.fft.rfft(item)\n    return np.abs(spectrum).argmax()",
        ),
        "np.fft.rfft(item)",
        ("    return np.abs", "    np.median(item[: 64 * AMOUNT])\n    return np.abs"),
    ),
]
HELD_OUT = [
    PythonWorkload(
        "pure-python",
        _build_source(
            "import random",
            _WORDS.format(count=250) + "    state = {word: number for number, word in enumerate(words)}",
            """    scores = {}
    for word in item.split():
        if word in state:
            scores[word] = scores.get(word, 0) + state[word] % 7
    return max(scores.values())""",
        ),
        "item.split()",
        (
            "    return max",
            "    ranked = sorted(list(scores.items())[:AMOUNT], key=lambda pair: -pair[1])\n    return max",
        ),
    ),
    PythonWorkload(
        "regular-expressions",
        _build_source(
            "import random\nimport re",
            _WORDS.format(count=300) + r"""    state = re.compile(r"\b(\w*?)([aeio]+\w)\b")""",
            "    matches = state.findall(item)\n    return len(matches)",
        ),
        "state.findall(item)",
        (
            "    matches =",
            """    item = re.sub(r"(\\w)\\s+", r"\\1 ", item[: 8 * AMOUNT]) + item[8 * AMOUNT :]\n    matches =""",
        ),
    ),
    PythonWorkload(
        "numpy-in-cache",
        _build_source(
            "import numpy as np",
            _GENERATOR
            + '    items, state = [generator.random((96 * SIZE, 96), "f")], generator.random((96, 96), "f") / 96',
            "    hidden = np.tanh(item @ state)\n    weights = np.exp(hidden @ state)\n    return weights.sum(axis=1)",
        ),
        "np.tanh(item @ state)",
        ("    return weights", "    weights[:AMOUNT] = np.log1p(weights[:AMOUNT].astype(float))\n    return weights"),
    ),
    PythonWorkload(
        "numpy-memory-bound",
        _build_source(
            "import numpy as np",
            _GENERATOR + '    items, state = [generator.random(384, "f")], generator.random((20000 * SIZE, 384), "f")',
            "    scores = state @ item\n    return scores.argmax()",
        ).replace("REPEATS = 50", "REPEATS = 16"),
        "state @ item",
        ("    return scores", "    np.argsort(scores[: 64 * AMOUNT], kind='stable')\n    return scores"),
    ),
    PythonWorkload(
        "pillow",
        _build_source(
            "import numpy as np\nfrom PIL import Image, ImageFilter",
            _GENERATOR
            + '    pixels = generator.integers(256, size=(160 * SIZE, 160, 3), dtype="B")\n'
            + "    items, state = [Image.fromarray(pixels)], None",
            """    small = item.resize((96, 96), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("L"))""",
        ),
        "item.resize((96, 96), Image.Resampling.BILINEAR)",
        ("    return np.as", "    small.crop((0, 0, 96, AMOUNT)).filter(ImageFilter.SHARPEN)\n    return np.as"),
    ),
    PythonWorkload(
        "pandas",
        _build_source(
            "import numpy as np\nimport pandas as pd",
            _GENERATOR
            + "    count = 20000 * SIZE\n"
            + '    columns = {"key": generator.integers(50, size=count), "value": generator.random(count)}\n'
            + "    items, state = [pd.DataFrame(columns)], None",
            '    means = item.groupby("key")["value"].mean()\n    return means.idxmax()',
        ),
        'item.groupby("key")["value"].mean()',
        ("    return means", '    item["value"].iloc[: 64 * AMOUNT].nunique()\n    return means'),
    ),
    PythonWorkload(
        "tokenizer",
        _build_source(
            "import random\nfrom huggingface_hub import hf_hub_download\nfrom tokenizers import Tokenizer",
            _WORDS.format(count=12)
            + "    items = [items * 2]\n"
            + '    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")\n'
            + "    state = Tokenizer.from_file(path)",
            "    encodings = state.encode_batch(item)\n    return len(encodings)",
        ),
        "state.encode_batch(item)",
        ("    return len(enc", "    state.decode([2000] * AMOUNT)\n    return len(enc"),
    ),
    PythonWorkload(
        "thread-pool",
        _build_source(
            "import random\nimport zlib\nfrom concurrent.futures import ThreadPoolExecutor",
            _WORDS.format(count=2000)
            + "    items, state, pool = [item.encode() for item in items], 6, ThreadPoolExecutor(2)",
            "    packed = zlib.compress(item, state)\n    return len(packed)",
        )
        .replace(
            "results.append(process(items[index % len(items)], state))",
            "results.append(pool.submit(process, items[index % len(items)], state))",
        )
        .replace("return len(results)", "return [future.result() for future in results]"),
        "zlib.compress(item, state)",
        ("    return len(packed", "    zlib.compress(item[: 64 * AMOUNT], 9)\n    return len(packed"),
    ),
]


def rename_variables(workload):
    source = workload.source.replace("process", "handle_item").replace("results", "outputs")
    return source.replace(
        "def handle_item(item, state):", '\n\ndef handle_item(item, state):\n    """Handle one item."""'
    )


def add_validation(workload):
    return workload.source.replace(
        "def process(item, state):", "def process(item, state):\n    assert item is not None"
    )


def add_logging(workload):
    return "import logging\n" + workload.source.replace(
        "        results = []", '        logging.getLogger("service").debug("%d items", REPEATS)\n        results = []'
    )


def extract_function(workload):
    source = workload.source.replace(workload.hot_call, "compute(item, state)")
    return source + f"\n\ndef compute(item, state):\n    return {workload.hot_call}\n"


def use_comprehension(workload):
    head, _, tail = workload.source.partition("        results = []\n        for index in range(REPEATS):\n")
    append, _, tail = tail.partition("\n")
    return (
        f"{head}        results = [{append.strip()[len('results.append(') : -1]} for index in range(REPEATS)]\n{tail}"
    )


HARMLESS_EDITS = [rename_variables, add_validation, add_logging, extract_function, use_comprehension]


def edit_source(workload, edit, amount=0):
    source = workload.source
    if edit == "more_calls":  # The smallest whole number that is 6% more.
        return source.replace("REPEATS = 50", "REPEATS = 53").replace("REPEATS = 16", "REPEATS = 17")
    if edit == "more_data":
        return source.replace("SIZE = 1", "SIZE = 5")
    if edit == "slower_code":
        return source.replace(*workload.slower_code).replace("AMOUNT = 0", f"AMOUNT = {amount}")
    return globals()[edit](workload) if edit else source
