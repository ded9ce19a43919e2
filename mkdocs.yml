site_name: phenocourse
theme:
  font: false # The pages fetch nothing from elsewhere.
  features: [content.code.copy, navigation.sections]
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start: [index.md, which-model.md, studies.md, command-line.md]
  - Your data: [data.md, design.md, databases.md, scaling.md]
  - Models:
      - multipar.md
      - time-to-event.md
      - parafac2.md
      - ranks.md
      - sequences.md
      - hidden-markov.md
      - deep-markov.md
      - treatment-effects.md
      - sustain.md
      - pseudotime.md
      - lasso.md
  - Results: [new-data.md, evaluation.md, report.md]
  - Methods: [method.md, parafac2-method.md, sequence-method.md]
  - Measured:
      - timings.md
      - benchmarks.md
      - parafac2-benchmarks.md
      - sequence-benchmarks.md
      - reading-benchmarks.md
      - evaluation-benchmarks.md
      - paper.md
  - Reference: [api.md, architecture.md]
