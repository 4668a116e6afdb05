site_name: jaxops
site_description: Operators for long-context LLM inference and training in JAX
strict: true
use_directory_urls: false # So that site/index.html can be opened as a file.
exclude_docs: theme/hooks.py
hooks: [docs/theme/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, notebooks, jaxops]
extra_css: [theme/extra.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site asks no other host for anything.
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light }

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - ipynb
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false }
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            line_length: 100
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Guide:
      - Home: README.md
      - getting-started.md
      - serving.md
      - servers.md
      - training.md
      - masks.md
      - sharding.md
      - sparse-models.md
      - commands.md
      - implementations.md
      - tuning.md
      - performance.md
      - porting.md
      - limits.md
      - CHANGELOG.md
  - Notebooks:
      - Overview: notebooks/README.md
      - 1. Paged attention: notebooks/1-paged-attention.ipynb
      - 2. Serving a model: notebooks/2-serving-a-model.ipynb
      - 3. The lightning indexer: notebooks/3-lightning-indexer.ipynb
      - 4. Norm, sum and tools: notebooks/4-norm-sum-and-tools.ipynb
      - 5. Training a sparse model: notebooks/5-training-a-sparse-model.ipynb
  - API reference:
      - Overview and rules: api/index.md
      - api/caches.md
      - api/paged.md
      - api/attention.md
      - api/indexer.md
      - api/norm-and-sum.md
      - api/implementations.md
      - api/compat.md
  - Contributing:
      - Overview: CONTRIBUTING.md
      - contributing/architecture.md
      - contributing/adding-an-operator.md
      - contributing/caches.md
      - contributing/models.md
      - contributing/formats.md
      - contributing/kernel-notes.md
      - contributing/kernel-limits.md
      - contributing/checking-kernels.md
      - contributing/kernel-targets.md
