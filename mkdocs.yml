site_name: torchops
site_dir: out/site
hooks: [tools/site.py]

nav:
  - Home: index.md
  - Installing: install.md
  - Guides:
      - guides/photo.md
      - guides/segmentation.md
      - guides/language-model.md
      - guides/caffe.md
      - examples.md
  - Topics:
      - filter.md
      - lattice.md
      - crf.md
      - cross-entropy.md
      - large-vocabularies.md
      - transformers.md
      - criterion.md
      - caffe.md
      - caffe-layers.md
      - mxnet.md
      - exporting.md
      - cuda.md
      - robustness.md
  - Speed:
      - speed-direct.md
      - speed-lattice.md
      - speed-logits.md
      - cuda-counts.md
  - Reference:
      - api.md
      - reference/torchops.md
      - reference/caffe.md
      - reference/compat.md
      - CHANGELOG.md
  - Contributing:
      - code.md
      - adding-an-operator.md
      - call-paths.md
      - cuda-checks.md
not_in_nav: examples/*

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # or each reader's browser would ask Google for one
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette: { primary: deep orange }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
            filters: ["!^_", "!^(extra_repr|setup_context|operator|places)$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
