site_name: Adamite
site_description: The Adam family for PyTorch, with torch's results from a faster, safer step
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start here: index.md
  - Guides:
      - Less memory: memory.md
      - bfloat16 and float16: precision.md
      - An EMA of the weights: ema.md
      - SGD, RMSprop, Adafactor and the rest: classes.md
      - Muon: muon.md
      - More optimizers: optimizers.md
      - Write your own optimizer: own-optimizer.md
      - Sparse gradients: sparse.md
      - Clipping, norms and backward: gradients.md
      - Frameworks: frameworks.md
      - torch.compile, AMP and distributed: integrations.md
      - Checkpoints: checkpoints.md
      - GPU: gpu.md
      - Migration: migration.md
  - Reference:
      - Options, paths and errors: usage.md
      - Differences from torch: differences.md
      - Platforms: platforms.md
      - Benchmarks: benchmarks.md
      - API reference: api.md
      - Architecture: architecture.md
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
