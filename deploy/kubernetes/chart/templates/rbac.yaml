{{- $name := printf "%s-router" (include "twostroke.name" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "twostroke.metadata" (list . "router") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}}
