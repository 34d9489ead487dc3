default:
  clientid: ekuiper
  enableClientSession: true
  protocolVersion: "3.1.1"
  qos: 1
  server: tcp://127.0.0.1:${BROKER}
