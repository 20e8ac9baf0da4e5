"""MkDocs' hooks. They add the files that lie outside docs/, and lead the pages' links to them."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: Any) -> Files:
    for source, name in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    for script in sorted(ROOT.glob("examples/*.py")):
        page = f"# {script.name}\n\n```python\n{script.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{script.stem}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"(examples/\w+)\.py\)", r"\1.md)", markdown)
    markdown = re.sub(r"\]\(\.\./((?:\.\./)*(?:examples/|README|CHANGELOG))", r"](\1", markdown)
    return re.sub(r"(\]\([./]*)README\.md", r"\1index.md", markdown)
