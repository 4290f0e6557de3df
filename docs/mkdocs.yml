site_name: fastsdr
docs_dir: manual
site_dir: ../site
theme:
  name: readthedocs
nav:
  - index.md
  - tutorial.md
  - methods.md
  - auto.md
  - prediction.md
  - interpretation.md
  - inference.md
  - survival.md
  - encoding.md
  - inputs.md
  - streaming.md
  - serving.md
  - embedding.md
  - migration.md
  - validation.md
  - benchmarks.md
  - internals.md
  - api.md
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
