site_name: nthgrad
site_description: PyTorch operators that can be differentiated to any order
site_dir: build/site
use_directory_urls: false # So that the pages also open from a folder.
strict: true
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [reference/style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/reference/docstrings.py]
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Quick start: index.md
  - Whole models: models.md
  - Operators:
      - Sampling: sampling.md
      - Resizing, scans and deformations: resampling.md
      - Deformable attention: attention.md
      - Filtering: filtering.md
      - Elliptic integrals: special.md
      - Interpolation: interpolate.md
      - Copulas: copula.md
      - Losses: losses.md
  - Solvers:
      - Roots and minima: optimize.md
      - Linear algebra: linalg.md
      - Integrals: integrate.md
      - ODEs: ode.md
  - The checker:
      - Guide: checker.md
      - Method and scores: checker-method.md
  - In practice:
      - The kernels' contract: contract.md
      - Training stacks: stacks.md
      - The GPU back end: gpu.md
      - Porting: porting.md
      - Porting from xitorch: xitorch.md
      - Benchmarks: benchmarks.md
  - Reference:
      - nthgrad: reference/nthgrad.md
      - nthgrad.nn: reference/nn.md
      - nthgrad.ndimage: reference/ndimage.md
      - nthgrad.flow: reference/flow.md
      - nthgrad.special: reference/special.md
      - nthgrad.interpolate: reference/interpolate.md
      - nthgrad.copula: reference/copula.md
      - nthgrad.optimize: reference/optimize.md
      - nthgrad.linalg: reference/linalg.md
      - nthgrad.integrate: reference/integrate.md
      - nthgrad.check: reference/check.md
      - nthgrad.compat: reference/compat.md
      - nthgrad.compat.xitorch: reference/xitorch.md
      - nthgrad.cli: reference/cli.md
  - Development:
      - Architecture: architecture.md
      - Adding an operator: extending.md
      - Testing: testing.md
