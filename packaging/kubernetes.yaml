# A cluster of three nodes. UNTESTED: this file matches the schemas of Kubernetes, but no Kubernetes has run it.
# Push the image to a registry of your own, put its name below, and then:
#   kubectl create secret generic leveret \
#     --from-literal=cluster-secret="$(openssl rand -hex 32)" --from-literal=password=change-me
#   kubectl apply -f packaging/kubernetes.yaml

# For clients. It sends them to the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: leveret
spec:
  selector: { app.kubernetes.io/name: leveret }
  ports:
    - { name: amqp, port: 5672 }
    - { name: http, port: 15672 }
---
# Gives each node a host name.
apiVersion: v1
kind: Service
metadata:
  name: leveret-nodes
spec:
  clusterIP: None
  # A node becomes ready only after it has reached the others.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: leveret }
  ports:
    - { name: peers, port: 25672 }
    - { name: metrics, port: 15692 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leveret
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: leveret }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leveret
spec:
  serviceName: leveret-nodes
  # To change it, also change LEVERET_PEERS, and run `leveret cluster add` or `leveret cluster remove`.
  replicas: 3
  # At the first start no node is ready until all run. Updates still replace one pod at a time.
  podManagementPolicy: Parallel
  # Time for the members of replicated queues to catch up before the next pod goes.
  minReadySeconds: 30
  selector:
    matchLabels: { app.kubernetes.io/name: leveret }
  template:
    metadata:
      labels: { app.kubernetes.io/name: leveret }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: leveret }
      containers:
        - name: leveret
          image: registry.example/leveret:0.2.0
          env:
            - name: LEVERET_NODE
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: LEVERET_PEERS
              value: >-
                leveret-0=leveret-0.leveret-nodes:25672,
                leveret-1=leveret-1.leveret-nodes:25672,
                leveret-2=leveret-2.leveret-nodes:25672
            - { name: LEVERET_PEER_LISTEN, value: "0.0.0.0:25672" }
            - { name: LEVERET_CLUSTER_SECRET_FILE, value: /run/secrets/leveret/cluster-secret }
            - { name: LEVERET_DEFAULT_USER, value: admin }
            - { name: LEVERET_DEFAULT_PASS_FILE, value: /run/secrets/leveret/password }
            - { name: LEVERET_DATA_DIR, value: /var/lib/leveret/data }
            - { name: LEVERET_LOG_FORMAT, value: json }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: http, containerPort: 15672 }
            - { name: metrics, containerPort: 15692 }
            - { name: peers, containerPort: 25672 }
          # A node serves no HTTP until it has found its cluster and recovered its data. This allows an hour for that.
          startupProbe:
            httpGet: { path: /health/live, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 1800
          livenessProbe:
            httpGet: { path: /health/live, port: metrics }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /health/ready, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 10
          # It has no limit on CPU, since a throttled reactor stalls all its clients. The broker takes 60 % of the memory.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/leveret }
            - { name: secrets, mountPath: /run/secrets/leveret, readOnly: true }
      volumes:
        - name: secrets
          secret: { secretName: leveret }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
