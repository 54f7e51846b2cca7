site_name: hf_incremental
site_description: Teach a Hugging Face model new labels and data without its old training set.
strict: true
# The built site then opens from the disk too.
use_directory_urls: false
exclude_docs: hooks.py
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, hf_incremental]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Docstrings are read from the source, since importing it would load torch.
            allow_inspection: false
            extensions: [docs/hooks.py]
            show_bases: false
            show_labels: false
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            # One entry of `Args` may describe several arguments, and types are in the signature.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Home: index.md
  - Guides:
      - guides/add-labels.md
      - guides/edit-labels.md
      - guides/hub-model.md
      - guides/chat.md
      - guides/release.md
      - guides/many-gpus.md
      - guides/share.md
      - guides/task-types.md
      - guides/extending.md
      - examples.md
  - Background:
      - how-it-works.md
      - accuracy.md
      - speed.md
      - paper-ssfn.md
      - paper-shutoff.md
  - Reference:
      - reference/command.md
      - reference/python.md
      - reference/trainer.md
      - reference/data-files.md
      - reference/reports.md
      - reference/checkpoint.md
      - reference/limits.md
  - Project:
      - changelog.md
      - contributing.md
