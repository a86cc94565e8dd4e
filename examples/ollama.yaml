# For Ollama's clients, on its port: tokenray serve examples/ollama.yaml
http_options:
  host: 127.0.0.1
  port: 11434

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
          autoscaling: {min_replicas: 0}  # loaded by its first request, and let go when idle
        - source: sentence-transformers/all-MiniLM-L6-v2
          name: all-minilm
          autoscaling: {min_replicas: 0}
