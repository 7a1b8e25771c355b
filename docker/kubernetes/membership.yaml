apiVersion: v1
kind: Service
metadata:
  name: reknit-membership
spec:
  selector: {app.kubernetes.io/component: membership}
  publishNotReadyAddresses: true # it is not ready until the hosts have reached it
  ports:
    - {name: job, port: 7400}
    - {name: http, port: 7401}
---
# Never two at once, and the volume outlives it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reknit-membership
spec:
  serviceName: reknit-membership
  replicas: 1
  podManagementPolicy: Parallel # so that one which is not ready can still be replaced
  selector:
    matchLabels: {app.kubernetes.io/component: membership}
  template:
    metadata:
      labels: {app.kubernetes.io/component: membership}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7401"}
    spec:
      containers:
        - name: reknit
          image: reknit
          args: [run, /etc/reknit/job.yaml, --dir=run, --only=membership, --watch, --stay]
          env:
            # Checkpoints go to a port that the Service does not carry.
            - name: REKNIT_NETWORK_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: job, containerPort: 7400}
            - {name: http, containerPort: 7401}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi} # and room for one checkpoint
  volumeClaimTemplates:
    - metadata:
        name: run
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
