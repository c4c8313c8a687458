{{- if and .Values.enabled .Values.admissionPolicy.create (include "devagent.usesApi" .) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "devagent.fullname" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ include "devagent.namespace" . }}:{{ include "devagent.account" . }}"
  variables:
    - name: own
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: isNode
      expression: request.resource.resource == "nodes"
  validations:
    - expression: >-
        [dyn(object), dyn(oldObject)].all(one, one == null ||
        (variables.isNode ? one.metadata.name : one.spec.?nodeName.orValue("")) in variables.own)
      message: devagent may change only what belongs to the Node that it runs on
    - expression: >-
        !variables.isNode || (object.spec.?unschedulable == oldObject.spec.?unschedulable &&
        object.spec.?taints.orValue([]).filter(taint, taint.?value.orValue("") != "devagent") ==
        oldObject.spec.?taints.orValue([]).filter(taint, taint.?value.orValue("") != "devagent"))
      message: devagent may not cordon its Node, or change a taint that is not its own
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "devagent.fullname" $ }}
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  policyName: {{ include "devagent.fullname" $ }}
  validationActions: [Deny]
{{- if include "devagent.repairs" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "devagent.fullname" $ }}.leases
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, DELETE], resources: [leases]}
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ include "devagent.namespace" . }}:{{ include "devagent.account" . }}"
  variables:
    - name: lease
      expression: 'request.operation == "DELETE" ? oldObject : object'
    - name: isFailure
      expression: variables.lease.metadata.name.startsWith("devagent-failed-")
  validations:
    - expression: variables.isFailure || variables.lease.metadata.name.startsWith("devagent-repair-")
      message: devagent may touch no Lease but those of its repairs
    {{- /* `repair --resume` deletes the failures of all nodes. */}}
    - expression: >-
        (variables.isFailure && request.operation == "DELETE") || variables.lease.spec.?holderIdentity.orValue("") in
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: devagent may take and end only the turn of the Node that it runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "devagent.fullname" $ }}.leases
  labels: {{- include "devagent.labels" $ | nindent 4 }}
spec:
  policyName: {{ include "devagent.fullname" $ }}.leases
  validationActions: [Deny]
{{- end }}
{{- end }}
