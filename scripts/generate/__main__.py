from pathlib import Path

from scripts.generate import FILES

for name, build_content in FILES.items():
    path, text = Path(__file__).parents[2] / name, build_content()
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
        print(f"Wrote {name}")
