site_name: hf-quant-plugin
site_dir: build/site
strict: true
# The site can then be opened from its files. Only its search needs a server.
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx]  # reads the `#:` comments of attributes
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_attribute_values: false
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}

# index.md, changelog.md and contributing.md are README.md, CHANGELOG.md and CONTRIBUTING.md.
nav:
  - Get started:
      - Overview: index.md
      - get-started/installation.md
      - get-started/quickstart.md
  - How-to guides:
      - Run:
          - guides/loading.md
          - guides/devices.md
          - guides/serve.md
      - Quantize:
          - guides/fit-a-memory.md
          - guides/data.md
          - guides/big-models.md
          - guides/compare-models.md
          - guides/embeddings.md
          - guides/speech-and-vision.md
      - Fine-tune:
          - guides/fine-tune.md
          - guides/adapters.md
      - Share:
          - publishing.md
          - guides/publish-for-vllm.md
          - guides/export-for-ollama.md
      - Help:
          - guides/migrating.md
          - guides/troubleshooting.md
  - Concepts:
      - concepts/quantization.md
      - concepts/kl.md
      - concepts/size.md
      - method.md
      - benchmarks.md
      - speed.md
      - concepts/glossary.md
  - Reference:
      - reference/command-line.md
      - reference/api.md
      - reference/recipes.md
      - reference/data.md
      - reference/formats.md
      - reference/gguf.md
      - reference/vllm.md
      - reference/saved-files.md
      - changelog.md
  - Internals:
      - internals/architecture.md
      - contributing.md
      - internals/loading.md
      - internals/storage.md
      - internals/calibration.md
      - internals/adapters.md
      - internals/runtimes.md
      - internals/kernels.md
      - internals/decoding.md
      - internals/gpu.md
      - internals/devices.md
