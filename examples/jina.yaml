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

# serve_config.yaml says what these are for.
controller_options:
  runtime_env: &streaming
    env_vars:
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "4"
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.deployments.proxy:middlewares

applications:
  - name: tokenray
    import_path: serve_app:build
    runtime_env: *streaming
    args:
      models:
        - source: HuggingFaceTB/SmolLM2-360M-Instruct
          name: smollm2
          quantize: int8
