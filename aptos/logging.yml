# The default logging set-up. A logging.yml in the working folder replaces it.
version: 1
formatters:
  plain: {format: "%(message)s"}
handlers:
  console: {class: logging.StreamHandler, formatter: plain, level: INFO, stream: "ext://sys.stderr"}
loggers:
  aptos: {level: INFO, handlers: [console]}
