# `make serve`, or `serve run serve_config.yaml`. docs/configuration.md lists every key.
http_options:
  host: 127.0.0.1
  port: 8000

logging_config:
  enable_access_log: false

controller_options:
  runtime_env: &streaming
    env_vars:
      # Ray Serve's quicker path for streams: it takes about a third of the CPU time a chunk.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824" # or that path cuts replies at 4 MiB
      # Idle, Serve's controller and metrics would take a tenth of a core from the models.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      # A frozen replica would keep its GPU while Ray waits for it to drain.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # With Ray's 10 s for each, a dead proxy is away for 30 s, and a frozen one for a minute.
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "4"
      # Drops clients that fall behind their answers.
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
