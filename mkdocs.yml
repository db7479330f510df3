site_name: anchor_hooks
site_description: Steer, erase and anchor concepts in a transformer, and measure what that did
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Start here: index.md
  - Guides:
      - guides/steer.md
      - guides/erase.md
      - guides/locate.md
      - guides/learn.md
      - guides/anchor.md
      - guides/measure.md
      - guides/train.md
      - guides/studies.md
      - guides/extend.md
  - Background:
      - models.md
      - anchoring.md
      - benchmarks.md
      - formats.md
      - architecture.md
  - Reference:
      - reference/models.md
      - reference/subspaces.md
      - reference/edits.md
      - reference/analysis.md
      - reference/questions.md
      - reference/plots.md
      - reference/training.md
      - reference/colors.md
      - reference/extending.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            preload_modules: [anchor_adapters]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false}
