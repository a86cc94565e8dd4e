# For Jina clients, on their customary port: tokenray serve examples/jina.yaml
http_options:
  host: 127.0.0.1
  port: 8000

# Ray's gRPC proxy listens on every interface, whatever `host` says. Firewall this port.
grpc_options:
  port: 12345
  enable_reflection: false
  grpc_servicer_functions: [serve_app.protocols.jina.add_to_server]

logging_config:
  enable_access_log: false

# Ray Serve's quicker path for streams: it takes about a third of the CPU time a chunk.
controller_options:
  runtime_env: &streaming
    env_vars:
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"

applications:
  - name: tokenray
    import_path: serve_app:build
    runtime_env: *streaming
    args:
      models:
        - source: HuggingFaceTB/SmolLM2-360M-Instruct
          name: smollm2
          quantize: int8
