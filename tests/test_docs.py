"""The manual's examples run. A block whose first line is `# NAME` is that file."""

import re
import runpy
import shlex

import numpy as np
import onnx
import pytest
import yaml
from helpers import REPOSITORY, parse_onnx_model
from markdown_it import MarkdownIt
from transformers import BertConfig, BertModel

from pytest_nvbenjo.cli.main import main

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def list_code_blocks(pages, language):
    return [token.content for page in pages for token in parse_page(page) if token.info == language]


@pytest.fixture
def examples(project):
    for block in list_code_blocks(PAGES, "python") + list_code_blocks(PAGES, "yaml"):
        project.write(re.match(r"# (\S+)\n", block)[1], block)
    signature = "(float[batch, sequence, 64] x) => (float[batch, sequence, 64] y)"
    model = parse_onnx_model(f"encoder {signature} {{ y = MatMul(x, w) }}", w=np.ones((64, 64), "f"))
    onnx.save(model, project.path / "model.onnx")
    return project


def test_the_example_tests_pass(examples):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "text"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("encoder")
    examples.write("encoder/vocab.txt", "\n".join(words))
    result = examples.run("--bench-once")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= "".join(list_code_blocks(PAGES, "python")).count("def test_")


def test_the_example_commands_and_script_run(examples, capsys):
    commands = "".join(list_code_blocks([REPOSITORY / "docs" / "command.md"], "console")).splitlines()
    for command in commands:
        lenient = ["--latency-tolerance=900%"] * ("compare" in command)
        assert main([*shlex.split(command)[1:], *lenient]) == 0, command
    assert (examples.path / "runs.html").exists()
    runpy.run_path("measure.py")
    assert "2 of 2" in capsys.readouterr().out


def test_every_flag_in_the_manual_exists_and_its_yaml_parses(pytestconfig):
    flags = {flag for page in PAGES for flag in re.findall(r"--(bench-[\w-]+)", page.read_text(encoding="utf-8"))}
    assert flags
    assert not {flag for flag in flags if not hasattr(pytestconfig.option, flag.replace("-", "_"))}
    assert all(isinstance(yaml.safe_load(block), dict) for block in list_code_blocks(PAGES, "yaml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    inline = [child for token in parse_page(page) for child in token.children or ()]
    links = filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline))
    for link in (link for link in links if not link.startswith("https://")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


def test_the_option_reference_is_current():
    render = runpy.run_path(str(REPOSITORY / "docs" / "make_options.py"))["render_reference"]
    assert (REPOSITORY / "docs" / "options.md").read_text(encoding="utf-8") == render()
