site_name: Adamite
site_description: Adam, AdamW, NAdam and RAdam for PyTorch, with torch's results from a faster, safer step
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Usage: index.md
  - Differences from torch: differences.md
  - Checkpoints: checkpoints.md
  - bfloat16 and float16: precision.md
  - An average of the weights: ema.md
  - Less memory: memory.md
  - Clipping, skipping and backward: gradients.md
  - Sparse gradients: sparse.md
  - Frameworks: frameworks.md
  - Training stacks: integrations.md
  - GPU: gpu.md
  - Caffe2, timm and old torch: migration.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: api.md
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
