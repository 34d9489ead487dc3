# eKuiper's server. Its REST sink posts to loopback only with enablePrivateNet.
basic:
  consoleLog: true
  enablePrivateNet: true
  fileLog: false
  ip: 127.0.0.1
  logLevel: warn
  restIp: 127.0.0.1
  restPort: ${PORT}
store:
  extStateType: sqlite
  type: sqlite
