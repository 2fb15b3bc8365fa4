site_name: botpot
site_dir: build/site
# Links name HTML files, so that the site also works without a server, apart from its search.
use_directory_urls: false
hooks: [docs/hooks.py]
watch: [botpot, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would be requested from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
extra_css: [reference/style.css]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: ["docs/hooks.py:RuntimeDocstrings"]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - tables.md
      - predicting.md
      - spaces.md
      - objectives.md
      - experiments.md
      - analysis.md
      - cluster.md
      - custom-methods.md
      - tpot.md
  - Explanation:
      - methods.md
      - samplers.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - reference/cli.md
      - reference/keys.md
      - reference/operators.md
      - Python API:
          - reference/estimators.md
          - reference/analysis.md
          - reference/samplers.md
          - reference/extension.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
