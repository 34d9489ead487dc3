# Alerts show at http://localhost:9093. Add a receiver to be told of them.
route:
  receiver: nobody
  group_by: [alertname]
receivers:
  - name: nobody
