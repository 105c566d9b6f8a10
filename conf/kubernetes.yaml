# A managed cluster of three nodes. It needs an etcd, the image, and a Secret named kvd: see
# docs/operations.md. It has not met a real Kubernetes cluster.

# Clients connect to tcp://kvd-0.kvd,kvd-1.kvd,kvd-2.kvd, and learn all nodes from one that answers.
apiVersion: v1
kind: Service
metadata:
  name: kvd
spec:
  clusterIP: None
  # A node serves before it is ready, and after a restart of all nodes none is ready at first.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvd
  ports:
    - {name: kvd, port: 7611}
    - {name: metrics, port: 7612}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvd
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvd
spec:
  serviceName: kvd
  # Before you lower this, run `kvctl cluster remove` for the pod with the highest number.
  replicas: 3
  # No node is ready until its peers are up, so none may wait for another. Updates still take one
  # pod at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: kvd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A node hands its slots over for up to 30 seconds, and then saves its data.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 7611
        runAsGroup: 7611
        # The volume and the Secret's files belong to root. This opens them to kvd's group.
        fsGroup: 7611
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Two copies of a key on one machine would fail together.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: kvd
      containers:
        - name: kvd
          image: kvd
          imagePullPolicy: IfNotPresent
          # These override conf/container.conf. The pod's address is advertised, and not its name,
          # because DNS caches give the old address for a while after a pod has moved.
          args:
            - --option=cluster.etcd=http://etcd:2379
            - --option=cluster.name=$(POD_NAMESPACE)
            - --option=cluster.node=$(POD_NAME)
            - --option=advertise=$(POD_IP)
            - --option=memory=4Gi
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: kvd, containerPort: 7611}
            - {name: metrics, containerPort: 7612}
          # Four CPUs give two workers. The limit on memory leaves room beside kvd's `memory`.
          resources:
            requests: {cpu: "4", memory: 5Gi}
            limits: {cpu: "4", memory: 5Gi}
          # /healthz answers while kvd loads its data or waits for etcd, so it needs no startup probe.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/kvd}
            - {name: secrets, mountPath: /etc/kvd/secrets, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: kvd
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # The journal and its snapshots take up to three times `memory`.
        resources:
          requests: {storage: 20Gi}
