# From the project's root: tokenray serve examples/custom_runner.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: tokenray
    import_path: serve_app:build
    args:
      runners:
        shallow: examples.custom_runner:ShallowRunner   # for models with "shallow" in their name
      models:
        - source: HuggingFaceTB/SmolLM2-135M-Instruct
          name: smollm2-shallow
