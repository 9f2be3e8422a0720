# Logging for commands that are run from this folder, in the format of logging.config.dictConfig.
# It replaces the package's default, to which it adds the time of day. A run also keeps its own train.log.
version: 1
formatters:
  timed: {format: "%(asctime)s  %(message)s", datefmt: "%H:%M:%S"}
handlers:
  # level: WARNING leaves only warnings and errors.
  console: {class: logging.StreamHandler, formatter: timed, level: INFO, stream: "ext://sys.stderr"}
loggers:
  aptos: {level: INFO, handlers: [console]}
