# Goes into Grafana's provisioning/dashboards, and loads zurau.json from the folder named here.

apiVersion: 1
providers:
  - name: zurau
    type: file
    options:
      path: /etc/grafana/dashboards
