openapi: 3.1.0
info:
  title: aenv
  version: "1"
  description: |
    The control plane of an aenv server. What runs inside a sandbox is reached through the proxy, and is not described here.

    A refused request changes nothing. Unknown fields are ignored, null is the same as an absent field unless a schema says
    otherwise, and no body is the same as an empty object. limits.md lists every limit.
servers:
  - url: http://127.0.0.1:8000
security:
  - key: []
tags:
  - {name: sandboxes}
  - {name: snapshots}
  - {name: templates}
  - {name: images}
  - {name: teams}
  - {name: node, description: "These take the server's own key. A team's key gets a 403."}
  - {name: cluster, description: "A cluster's gateways and schedulers serve these, to the operator's key. A single server gives a 404."}

paths:
  /health:
    get:
      operationId: health
      summary: Say that the server is serving
      security: []
      responses: {"204": &done {description: Done}}

  /ready:
    get:
      operationId: ready
      summary: Say whether the server could start a sandbox. A 503 says why not
      security: []
      responses: {"204": *done, 5XX: {$ref: "#/components/responses/Failed"}}

  /sandboxes:
    post:
      operationId: createV1
      tags: [sandboxes]
      summary: Start a sandbox that lives for 15 seconds unless it says otherwise
      parameters: [&once {$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody: &newSandbox
        required: true
        content: {application/json: {schema: {allOf: [{$ref: "#/components/schemas/NewSandbox"}], required: [templateID]}}}
      responses: &started
        "201": &sandbox {$ref: "#/components/responses/Sandbox"}
        4XX: &refused {$ref: "#/components/responses/Refused"}
        5XX: &failed {$ref: "#/components/responses/Failed"}
    get:
      operationId: listRunning
      tags: [sandboxes]
      summary: List all running sandboxes, newest first
      parameters:
        - &byMetadata {name: metadata, in: query, description: "Pairs that must all match, as in user=abc&app=prod, URL-encoded", schema: {type: string}}
        - &byTemplate {name: template, in: query, description: "A template's id, or its name at create", schema: {type: string}}
        - &byStart {name: startedAfter, in: query, schema: &time {type: string, format: date-time}}
      responses:
        "200":
          description: The sandboxes
          headers:
            X-Unreachable-Nodes: &without
              description: "From a gateway, on any reply that takes several nodes: those that did not answer, joined by commas. Past 100, the last item is + and a count"
              schema: {type: string}
          content: &listed {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/ListedSandbox"}}}}
        4XX: *refused
        5XX: *failed
  /v2/sandboxes:
    post:
      operationId: create
      tags: [sandboxes]
      summary: Start a sandbox that lives for 5 minutes unless it says otherwise
      parameters: [*once]
      requestBody: *newSandbox
      responses: *started
    get:
      operationId: list
      tags: [sandboxes]
      summary: List a page of sandboxes
      parameters:
        - {name: state, in: query, explode: false, description: "By default running and paused", schema: {type: array, items: {$ref: "#/components/schemas/State"}}}
        - *byMetadata
        - *byTemplate
        - *byStart
        - {name: order, in: query, description: By startedAt, schema: {enum: [desc, asc]}}
        - &pageSize {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 100, default: 100}}
        - &pageToken {name: nextToken, in: query, description: "The previous page's X-Next-Token", schema: {type: string}}
      responses:
        "200":
          description: The page
          headers:
            X-Next-Token: &next {description: Absent from the last page, schema: {type: string}}
            X-Total-Running: {description: The running sandboxes that match on all pages, schema: {type: integer}}
            X-Unreachable-Nodes: *without
          content: *listed
        4XX: *refused
        5XX: *failed
  /sandboxes-cold:
    post:
      operationId: createFromImage
      tags: [sandboxes]
      summary: Start a sandbox from an image, which is converted first if need be
      parameters: [*once]
      requestBody:
        required: true
        content: {application/json: {schema: {allOf: [{$ref: "#/components/schemas/NewSandbox"}], required: [image]}}}
      responses: *started
  /sandboxes/metrics:
    get:
      operationId: latestMetrics
      tags: [sandboxes]
      summary: Give the latest sample of each running sandbox among those named
      parameters:
        - {name: sandbox_ids, in: query, required: true, explode: false, schema: {type: array, minItems: 1, maxItems: 100, items: {type: string}}}
      responses:
        "200":
          description: The samples, by id
          content:
            application/json:
              schema: {type: object, required: [sandboxes], properties: {sandboxes: {type: object, additionalProperties: {$ref: "#/components/schemas/Sample"}}}}
        4XX: *refused
        5XX: *failed
  /sandboxes/{sandboxID}:
    parameters: &ofSandbox [{name: sandboxID, in: path, required: true, schema: {type: string}}]
    get:
      operationId: describe
      tags: [sandboxes]
      summary: Describe a sandbox
      parameters:
        - &waitDurable {name: waitDurable, in: query, description: Seconds to wait for its captures to be durable, schema: {type: integer, minimum: 0, maximum: 3600}}
      responses:
        "200": {description: The sandbox, content: {application/json: {schema: {$ref: "#/components/schemas/SandboxDetail"}}}}
        4XX: *refused
        5XX: *failed
    delete:
      operationId: kill
      tags: [sandboxes]
      summary: Delete a sandbox, in any state
      responses: &nothing {"204": *done, 4XX: *refused, 5XX: *failed}
  /sandboxes/{sandboxID}/connect:
    parameters: *ofSandbox
    post:
      operationId: connectV1
      tags: [sandboxes]
      summary: The same as /v2/sandboxes/{sandboxID}/connect
      requestBody: &connect {content: {application/json: {schema: {$ref: "#/components/schemas/Connect"}}}}
      responses: &connected {"200": *sandbox, "201": *sandbox, 4XX: *refused, 5XX: *failed}
  /v2/sandboxes/{sandboxID}/connect:
    parameters: *ofSandbox
    post:
      operationId: connect
      tags: [sandboxes]
      summary: Resume a paused sandbox (201), or extend a running one's deadline (200)
      requestBody: *connect
      responses: *connected
  /sandboxes/{sandboxID}/resume:
    parameters: *ofSandbox
    post:
      operationId: resume
      tags: [sandboxes]
      summary: Resume a paused sandbox, by default for 15 seconds. A running one gets a 409
      requestBody: *connect
      responses: *connected
  /sandboxes/{sandboxID}/timeout:
    parameters: *ofSandbox
    post:
      operationId: setTimeout
      tags: [sandboxes]
      summary: Move a running sandbox's deadline, either way
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [timeout], properties: {timeout: &seconds {$ref: "#/components/schemas/Seconds"}}}}}
      responses: *nothing
  /sandboxes/{sandboxID}/refreshes:
    parameters: *ofSandbox
    post:
      operationId: refresh
      tags: [sandboxes]
      summary: Let a running sandbox live at least so long, by default 15 seconds
      requestBody: {content: {application/json: {schema: {type: object, properties: {duration: *seconds}}}}}
      responses: *nothing
  /sandboxes/{sandboxID}/paused-retention:
    parameters: *ofSandbox
    put:
      operationId: setRetention
      tags: [sandboxes]
      summary: Set how long it may stay paused
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [pausedRetentionSeconds], properties: {pausedRetentionSeconds: {$ref: "#/components/schemas/Retention"}}}
      responses: *nothing
  /sandboxes/{sandboxID}/network:
    parameters: *ofSandbox
    get:
      operationId: describeNetwork
      tags: [sandboxes]
      summary: Give its egress policy, counters and recent drops
      responses:
        "200": {description: Its network, content: {application/json: {schema: {$ref: "#/components/schemas/Network"}}}}
        4XX: *refused
        5XX: *failed
    put:
      operationId: setNetwork
      tags: [sandboxes]
      summary: Replace a running sandbox's egress policy. A rate that is not given is kept
      requestBody:
        content: {application/json: {schema: {allOf: [{$ref: "#/components/schemas/Egress"}], properties: {allow_internet_access: &flag {type: boolean}}}}}
      responses: *nothing
  /sandboxes/{sandboxID}/pause:
    parameters: *ofSandbox
    post:
      operationId: pause
      tags: [sandboxes]
      summary: Capture it and stop it. A paused one gets a 409
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                memory: &memory {type: boolean, default: true, description: With false only the disk is used}
                requireHealthyGuest: {const: false}
      responses: *nothing
  /sandboxes/{sandboxID}/fork:
    parameters: *ofSandbox
    post:
      operationId: fork
      tags: [sandboxes]
      summary: Capture a running sandbox once and start copies, which live for 15 seconds unless timeout says otherwise
      parameters: [*once]
      requestBody:
        content: {application/json: {schema: {type: object, properties: {timeout: *seconds, count: {type: integer, minimum: 1, maximum: 100, default: 1}}}}}
      responses:
        "201":
          description: For each copy, the sandbox or why it did not start
          content:
            application/json:
              schema:
                type: array
                items: {type: object, properties: {sandbox: {$ref: "#/components/schemas/Sandbox"}, error: {$ref: "#/components/schemas/Error"}}}
        4XX: *refused
        5XX: *failed
  /sandboxes/{sandboxID}/snapshots:
    parameters: *ofSandbox
    post:
      operationId: snapshot
      tags: [snapshots]
      summary: Capture a running sandbox as a template, and let it carry on
      parameters: [*once]
      requestBody: {content: {application/json: {schema: {type: object, properties: {name: &name {$ref: "#/components/schemas/Name"}, memory: *memory}}}}}
      responses: {"201": &snapshot {$ref: "#/components/responses/Snapshot"}, 4XX: *refused, 5XX: *failed}
  /sandboxes/{sandboxID}/rollback:
    parameters: *ofSandbox
    post:
      operationId: rollback
      tags: [sandboxes]
      summary: Reset it in place to a snapshot or a template. It ends running
      parameters: [*once]
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [snapshotID], properties: {snapshotID: *name, timeout: *seconds, memory: *memory}}}}
      responses: {"200": *sandbox, 4XX: *refused, 5XX: *failed}
  /sandboxes/{sandboxID}/logs:
    parameters: *ofSandbox
    get:
      operationId: logsV1
      tags: [sandboxes]
      summary: Give its log, both as lines and as entries
      parameters:
        - {name: start, in: query, description: Unix milliseconds, schema: &count {type: integer, minimum: 0}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647, default: 1000}}
      responses:
        "200":
          description: The log
          content:
            application/json:
              schema:
                type: object
                required: [logs, logEntries]
                properties:
                  logs: {type: array, items: {type: object, required: [timestamp, line], properties: {timestamp: *time, line: &text {type: string}}}}
                  logEntries: &entries {type: array, items: {$ref: "#/components/schemas/LogEntry"}}
        4XX: *refused
        5XX: *failed
  /v2/sandboxes/{sandboxID}/logs:
    parameters: *ofSandbox
    get:
      operationId: logs
      tags: [sandboxes]
      summary: Give a page of its log, also for an hour after a kill
      parameters:
        - &cursor {name: cursor, in: query, description: "Unix milliseconds, included", schema: *count}
        - &direction {name: direction, in: query, schema: {enum: [forward, backward]}}
        - &level {name: level, in: query, description: The least, schema: {$ref: "#/components/schemas/Level"}}
        - {name: search, in: query, description: Text in the message, schema: {type: string, maxLength: 256}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 1000, default: 1000}}
      responses:
        "200": {description: The page, content: {application/json: {schema: {type: object, required: [logs], properties: {logs: *entries}}}}}
        4XX: *refused
        5XX: *failed
  /sandboxes/{sandboxID}/metrics:
    parameters: *ofSandbox
    get:
      operationId: metrics
      tags: [sandboxes]
      summary: Give samples of its use. They start with the first request
      parameters:
        - {name: start, in: query, description: "Unix seconds, included", schema: *count}
        - {name: end, in: query, description: "Unix seconds, included", schema: *count}
      responses:
        "200": {description: The samples, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Sample"}}}}}
        4XX: *refused
        5XX: *failed

  /snapshots:
    get:
      operationId: listSnapshots
      tags: [snapshots]
      summary: List a page of snapshots, newest first
      parameters: [{name: sandboxID, in: query, schema: *text}, {name: name, in: query, schema: *text}, *pageSize, *pageToken]
      responses:
        "200":
          description: The page
          headers: {X-Next-Token: *next}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Snapshot"}}}}
        4XX: *refused
        5XX: *failed
  /snapshots/{snapshotID}:
    parameters: &ofSnapshot [{name: snapshotID, in: path, required: true, schema: *name}]
    get:
      operationId: describeSnapshot
      tags: [snapshots]
      summary: Describe a snapshot
      parameters: [*waitDurable]
      responses: {"200": *snapshot, 4XX: *refused, 5XX: *failed}
  /snapshots/{snapshotID}/export:
    parameters: *ofSnapshot
    post:
      operationId: exportSnapshot
      tags: [snapshots]
      summary: Push its disk to a registry as an overlaybd image
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [image]
              properties: {image: &image {$ref: "#/components/schemas/ImageName"}, registry: &credentials {$ref: "#/components/schemas/Credentials"}}
      responses:
        "200":
          description: The image is in its registry
          content:
            application/json:
              schema:
                type: object
                required: [image, digest, layers]
                properties: {image: *text, digest: *text, layers: &layers {type: array, items: {$ref: "#/components/schemas/Layer"}}}
        4XX: *refused
        5XX: *failed
  /lineage:
    get:
      operationId: lineage
      tags: [snapshots]
      summary: List sandboxes, snapshots and templates, each straight before its descendants
      parameters: [{name: id, in: query, description: Only the ancestors and descendants of this one, schema: *text}]
      responses:
        "200": {description: The tree, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Generation"}}}}}
        4XX: *refused
        5XX: *failed

  /templates:
    get:
      operationId: listTemplates
      tags: [templates]
      summary: List all templates but snapshots, newest first
      responses:
        "200": {description: The templates, content: &templates {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Template"}}}}}
        4XX: *refused
        5XX: *failed
  /v2/templates:
    get:
      operationId: pageTemplates
      tags: [templates]
      summary: List a page of them
      parameters: [*pageSize, *pageToken]
      responses: {"200": {description: The page, headers: {X-Next-Token: *next}, content: *templates}, 4XX: *refused, 5XX: *failed}
    post:
      operationId: openBuildV2
      tags: [templates]
      summary: The same as POST /v3/templates
      requestBody: &order
        required: true
        content:
          application/json:
            schema:
              type: object
              anyOf: [{required: [name]}, {required: [alias]}]
              properties:
                name: *name
                alias: *name
                tags: &tags {type: array, maxItems: 100, items: {type: string, pattern: "^[A-Za-z0-9_.-]{1,128}$"}}
                cpuCount: &cpus {$ref: "#/components/schemas/CPUCount"}
                memoryMB: &memoryMB {$ref: "#/components/schemas/MemoryMB"}
                minFreeDiskMb: {type: integer, minimum: 0, maximum: 245760}
      responses: &opened
        "202":
          description: The build waits for its steps
          content:
            application/json:
              schema:
                allOf: [{$ref: "#/components/schemas/Names"}]
                required: [buildID, tags]
                properties: {buildID: *text, tags: &texts {type: array, items: {type: string}}}
        4XX: *refused
        5XX: *failed
  /v3/templates:
    post:
      operationId: openBuild
      tags: [templates]
      summary: Open a build, which must be started within an hour
      requestBody: *order
      responses: *opened
  /templates/{templateID}:
    parameters: &ofTemplate [&templateID {name: templateID, in: path, required: true, schema: *name}]
    get:
      operationId: describeTemplate
      tags: [templates]
      summary: Describe a template and the builds that its tags stand for
      responses:
        "200":
          description: The template
          content:
            application/json:
              schema:
                allOf: [{$ref: "#/components/schemas/Template"}]
                required: [builds]
                properties:
                  builds:
                    type: array
                    items:
                      allOf: [{$ref: "#/components/schemas/Size"}]
                      required: [buildID, status]
                      properties: {buildID: *text, status: &buildState {$ref: "#/components/schemas/BuildState"}}
        4XX: *refused
        5XX: *failed
    patch:
      operationId: publishV1
      tags: [templates]
      summary: The same as PATCH /v2/templates/{templateID}
      requestBody: &publish {content: {application/json: {schema: {type: object, properties: {public: *flag}}}}}
      responses: &named
        "200": {description: Its id and names, content: {application/json: {schema: {$ref: "#/components/schemas/Names"}}}}
        4XX: *refused
        5XX: *failed
    delete:
      operationId: deleteTemplate
      tags: [templates]
      summary: Delete one tag, or with no tag a template or snapshot and its running builds
      responses: *nothing
  /v2/templates/{templateID}:
    parameters: *ofTemplate
    patch:
      operationId: publish
      tags: [templates]
      summary: Record whether it is public
      requestBody: *publish
      responses: *named
  /templates/aliases/{templateID}:
    parameters: *ofTemplate
    get:
      operationId: findTemplate
      tags: [templates]
      summary: Find a template by its name
      responses: *named
  /templates/{templateID}/tags:
    parameters: *ofTemplate
    get:
      operationId: listTags
      tags: [templates]
      summary: List its tags
      responses:
        "200":
          description: The tags
          content:
            application/json:
              schema: {type: array, items: {type: object, required: [tag, buildID, createdAt], properties: {tag: *text, buildID: *text, createdAt: *time}}}
        4XX: *refused
        5XX: *failed
  /templates/tags:
    post:
      operationId: assignTags
      tags: [templates]
      summary: Make tags stand for the build that target stands for
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [target, tags], properties: {target: *name, tags: *tags}}}}
      responses:
        "201": {description: The build and the tags, content: {application/json: {schema: {type: object, required: [buildID, tags], properties: {buildID: *text, tags: *texts}}}}}
        4XX: *refused
        5XX: *failed
    delete:
      operationId: removeTags
      tags: [templates]
      summary: Remove tags other than default
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [name, tags], properties: {name: *name, tags: *tags}}}}
      responses: *nothing
  /templates/{templateID}/files/{hash}:
    parameters: [*templateID, &hash {name: hash, in: path, required: true, schema: {$ref: "#/components/schemas/Hash"}}]
    get:
      operationId: uploadLink
      tags: [templates]
      summary: Say whether an upload is there, and give a URL for it that needs no key for an hour
      responses:
        "201": {description: The link, content: {application/json: {schema: {type: object, required: [present, url], properties: {present: *flag, url: *text}}}}}
        4XX: *refused
        5XX: *failed
  /uploads/{hash}:
    parameters: [*hash]
    put:
      operationId: upload
      tags: [templates]
      summary: Store a tar for a COPY, or an image's archive. A link's parameters stand in for the key
      security: [{key: []}, {}]
      parameters: [{name: expires, in: query, schema: *count}, {name: signature, in: query, schema: *text}, {name: keyID, in: query, schema: *text}, {name: node, in: query, schema: *text}]
      requestBody: {content: {application/octet-stream: {schema: {type: string, format: binary}}}}
      responses: *nothing
    head:
      operationId: uploaded
      tags: [templates]
      summary: Test for an upload
      responses: {"204": *done, 4XX: {description: It is not there, or the request was refused}}
  /v2/templates/{templateID}/builds/{buildID}:
    parameters: &ofBuild [*templateID, {name: buildID, in: path, required: true, schema: *text}]
    post:
      operationId: startBuild
      tags: [templates]
      summary: Start a build. Repeating it does nothing
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Plan"}}}}
      responses: {"202": {description: It has started}, 4XX: *refused, 5XX: *failed}
  /templates/{templateID}/builds/{buildID}/status:
    parameters: *ofBuild
    get:
      operationId: buildStatus
      tags: [templates]
      summary: Give a build's state and a page of its log
      parameters:
        - {name: logsOffset, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
        - &buildPage {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 100, default: 100}}
        - *level
      responses:
        "200":
          description: The build
          content:
            application/json:
              schema:
                type: object
                required: [templateID, buildID, status, logs, logEntries]
                properties:
                  templateID: *text
                  buildID: *text
                  status: *buildState
                  logs: {type: array, maxItems: 0}
                  logEntries: &buildEntries {type: array, items: {$ref: "#/components/schemas/BuildEntry"}}
                  reason: {type: object, required: [message], properties: {message: *text, step: *text, logEntries: *buildEntries}}
        4XX: *refused
        5XX: *failed
  /templates/{templateID}/builds/{buildID}/logs:
    parameters: *ofBuild
    get:
      operationId: buildLogs
      tags: [templates]
      summary: Give a page of a build's log, by time
      parameters: [*cursor, *direction, *buildPage, *level]
      responses:
        "200": {description: The page, content: {application/json: {schema: {type: object, required: [logs], properties: {logs: *buildEntries}}}}}
        4XX: *refused
        5XX: *failed

  /images:
    post:
      operationId: pullImage
      tags: [images]
      summary: Convert an image from a registry or an upload
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [image]
              properties:
                image: *image
                diskSizeMB: &diskMB {$ref: "#/components/schemas/DiskSizeMB"}
                refresh: {type: boolean, description: Ask the registry even if the image is stored}
                fromImageRegistry: *credentials
                upload: {$ref: "#/components/schemas/Hash"}
      responses:
        "200": {description: It is ready, content: &anImage {application/json: {schema: {$ref: "#/components/schemas/Image"}}}}
        "202": {description: It is not yet ready, content: *anImage}
        4XX: *refused
        5XX: *failed
    get:
      operationId: listImages
      tags: [images]
      summary: List images, with conversions that are under way or have just failed
      parameters: [{name: image, in: query, schema: *image}, {name: diskSizeMB, in: query, schema: {type: integer, minimum: 0, maximum: 262144}}]
      responses:
        "200": {description: The images, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Image"}}}}}
        4XX: *refused
        5XX: *failed
    delete:
      operationId: deleteImage
      tags: [images]
      summary: Delete an image at every size, and end its conversions
      parameters: [{name: image, in: query, required: true, schema: *image}]
      responses: *nothing

  /quota:
    get:
      operationId: ownQuota
      tags: [teams]
      summary: Give the caller's team, its limits and its use
      responses: &quota
        "200": {description: The quota, content: {application/json: {schema: {$ref: "#/components/schemas/Quota"}}}}
        4XX: *refused
        5XX: *failed
  /quotas:
    get:
      operationId: listQuotas
      tags: [teams, node]
      summary: Give every team's
      responses:
        "200": {description: The quotas, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Quota"}}}}}
        4XX: *refused
        5XX: *failed
  /quotas/{team}:
    parameters: [{name: team, in: path, required: true, schema: &team {$ref: "#/components/schemas/Team"}}]
    patch:
      operationId: setQuota
      tags: [teams, node]
      summary: Set some of a team's limits. null lifts one
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                runningSandboxes: &limit {type: [integer, "null"], minimum: 0, maximum: 2147483647}
                cpuCount: *limit
                memoryMB: *limit
                pausedSandboxes: *limit
                templates: *limit
      responses: *quota
  /keys:
    post:
      operationId: createKey
      tags: [teams, node]
      summary: Make a key, and its team if that is new
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, required: [team], properties: {team: *team, name: {type: string, maxLength: 100}}}}}
      responses:
        "201":
          description: The key, which is never shown again
          content: {application/json: {schema: {allOf: [{$ref: "#/components/schemas/Key"}], required: [key], properties: {key: *text}}}}
        4XX: *refused
        5XX: *failed
    get:
      operationId: listKeys
      tags: [teams, node]
      summary: List keys
      parameters: [{name: team, in: query, schema: *team}]
      responses:
        "200": {description: The keys, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Key"}}}}}
        4XX: *refused
        5XX: *failed
  /keys/{keyID}:
    parameters: [{name: keyID, in: path, required: true, schema: *text}]
    delete:
      operationId: revokeKey
      tags: [teams, node]
      summary: Revoke a key
      responses: *nothing

  /node/usage:
    get:
      operationId: nodeUsage
      tags: [node]
      summary: Give the node's memory, and what each running sandbox uses. No guest is woken
      parameters:
        - &ofNode {name: node, in: query, description: "Has a gateway ask this node: its id, the start of that, or its host's name. A single server ignores it", schema: *text}
      responses:
        "200": {description: The figures, content: {application/json: {schema: {$ref: "#/components/schemas/NodeUsage"}}}}
        4XX: *refused
        5XX: *failed
  /metrics:
    get:
      operationId: prometheus
      tags: [node]
      summary: Give metrics for Prometheus
      security: [{key: []}, {bearer: []}]
      parameters: [*ofNode]
      responses: {"200": {description: The metrics, content: {text/plain: {schema: *text}}}, 4XX: *refused, 5XX: *failed}
  /storage:
    get:
      operationId: storageUsage
      tags: [node]
      summary: Say what the repository and the cache hold
      parameters: [*ofNode]
      responses:
        "200": {description: The figures, content: {application/json: {schema: {$ref: "#/components/schemas/Storage"}}}}
        4XX: *refused
        5XX: *failed
  /storage/gc:
    post:
      operationId: collect
      tags: [node]
      summary: Delete what no name has and no node holds
      parameters: [*ofNode]
      requestBody: {content: {application/json: {schema: {type: object, properties: {dryRun: *flag}}}}}
      responses:
        "200":
          description: What went, and what nodes still hold
          content: {application/json: {schema: {type: object, required: [freed, held], properties: {freed: &amount {$ref: "#/components/schemas/Amount"}, held: *amount}}}}
        4XX: *refused
        5XX: *failed
  /storage/verify:
    post:
      operationId: verify
      tags: [node]
      summary: Read snapshots through, and check them against their manifests
      parameters: [*ofNode]
      requestBody:
        content:
          application/json:
            schema: {type: object, properties: {names: {type: array, maxItems: 1000, items: *text, description: "Templates, images or paused sandboxes; by default all"}}}
      responses:
        "200":
          description: What was read, and any damage
          content:
            application/json:
              schema:
                type: object
                required: [snapshots, read, streamed, damage]
                properties:
                  snapshots: *count
                  read: *amount
                  streamed: *count
                  damage: {type: array, items: {type: object, required: [object, problem, harms], properties: {object: *text, problem: *text, harms: *texts}}}
        4XX: *refused
        5XX: *failed
  /storage/nodes/{nodeID}:
    parameters: [{name: nodeID, in: path, required: true, schema: *text}]
    delete:
      operationId: forgetNode
      tags: [node]
      summary: Give up all that a server which is gone for good had held, its paused sandboxes included
      responses: *nothing

  /nodes:
    get:
      operationId: listNodes
      tags: [cluster]
      summary: List the nodes, as they last reported
      responses:
        "200": {description: The nodes, content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Node"}}}}}
        4XX: *refused
        5XX: *failed
  /nodes/{nodeID}:
    parameters: &oneNode [{name: nodeID, in: path, required: true, description: "A node's id, its first 8 characters or more, or its host's name", schema: *text}]
    get:
      operationId: getNode
      tags: [cluster]
      summary: Ask a node for a report, and describe it
      responses: &node
        "200": {description: The node, content: {application/json: {schema: {$ref: "#/components/schemas/Node"}}}}
        4XX: *refused
        5XX: *failed
    delete:
      operationId: removeNode
      tags: [cluster]
      summary: Take a node out of the cluster. It is a 409 while the node has its lease, or a paused sandbox that can still move
      responses: *nothing
  /nodes/{nodeID}/drain:
    parameters: *oneNode
    post:
      operationId: drainNode
      tags: [cluster]
      summary: Have a node take no sandbox, and move those that it has to others. The reply does not wait for that
      responses: *node
    delete:
      operationId: undrainNode
      tags: [cluster]
      summary: Let a node take sandboxes again
      responses: *node
  /nodes/{nodeID}/dead:
    parameters: *oneNode
    post:
      operationId: declareNodeDead
      tags: [cluster]
      summary: Give up a node and all that was running on it. It is a 409 while the node has its lease
      responses: *node

components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-API-Key}
    bearer: {type: http, scheme: bearer, description: "The same key, for /metrics alone"}

  parameters:
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      description: For 24 hours, a request that repeats it does nothing and gets the first one's reply
      schema: {type: string, pattern: "^[!-~]{1,255}$"}

  responses:
    Sandbox: {description: The running sandbox, content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}}
    Snapshot: {description: The snapshot, content: {application/json: {schema: {$ref: "#/components/schemas/Snapshot"}}}}
    Refused:
      description: |
        - 400: the request is malformed, is over a limit, or asks for what aenv lacks.
        - 401: the key is missing or wrong.
        - 403: the route is not for a team's key, or a registry refused the credentials.
        - 404: the caller's team has no such thing.
        - 408, 413, 431: the request is too slow or too large.
        - 409: the thing is in the wrong state, or the Idempotency-Key is in use.
        - 410: the sandbox or snapshot was lost.
        - 422: the first reply to the Idempotency-Key is no longer kept.
        - 424: a registry cannot be reached, or goes on failing.
        - 429: over a quota, or, with Retry-After, over the request rate.
      content: &error {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    Failed:
      description: |
        - 500: a fault of the server or its repository. From a gateway, also a node that fell silent and may have carried out the request.
        - 503: the server is short of memory or connections, or is stopping, or a cluster's node is unreachable. A retry may succeed.
      content: *error

  schemas:
    Error:
      type: object
      required: [code, message]
      properties:
        code: {type: integer, description: The status}
        message: *text
        error_code: {enum: [idempotency_request_mismatch, idempotency_in_progress, idempotency_outcome_unknown, sandbox_unreachable]}
    Name:
      description: "A template's or snapshot's name or id, as [default/]name[:tag], in any case. A build's id may stand for the tag"
      type: string
      pattern: "^(default/)?[A-Za-z0-9_-]{1,128}(:[A-Za-z0-9_.-]{1,128})?$"
    ImageName: {type: string, minLength: 1, description: "[HOST/]NAME[:TAG][@sha256:DIGEST]"}
    Hash: {type: string, pattern: "^[0-9a-f]{64}$", description: "An upload's name, which the client chooses"}
    Team: {type: string, pattern: "^[a-z0-9][a-z0-9-]{0,31}$"}
    Seconds: {type: integer, minimum: 0, maximum: 2147483647, description: Seconds from now}
    Retention: {type: [integer, "null"], minimum: 3600, maximum: 3153600000, description: "Seconds that it may stay paused, or null for ever"}
    CPUCount: {type: integer, minimum: 1, maximum: 32}
    MemoryMB: {type: integer, minimum: 256, description: "In MiB, and at most the host's"}
    DiskSizeMB: {type: integer, minimum: 64, maximum: 262144, description: "The size of an image's filesystem, in MiB"}
    Mbps: {type: integer, minimum: 0, maximum: 1000000, description: "Megabits a second, or 0 for no limit"}
    State: {enum: [running, paused, lost]}
    BuildState: {enum: [waiting, building, ready, error]}
    Level: {enum: [debug, info, warn, error]}
    Strings: {type: object, additionalProperties: {type: string}}
    Unsupported: {description: "aenv lacks this, and refuses it unless it is empty", type: [object, array, "null"], maxProperties: 0, maxItems: 0}

    NewSandbox:
      type: object
      properties:
        templateID: *name
        image: *image
        cpuCount: *cpus
        memoryMB: *memoryMB
        diskSizeMB: *diskMB
        timeout: *seconds
        metadata:
          description: Keys that start with "aenv." are reserved, and stand for fields that the SDKs cannot send
          type: object
          additionalProperties: *text
          properties:
            aenv.image: *image
            aenv.cpuCount: &digits {type: string, pattern: "^[0-9]+$"}
            aenv.memoryMB: *digits
            aenv.diskSizeMB: *digits
            aenv.pausedRetentionSeconds: *digits
            aenv.sendLimitMbps: *digits
            aenv.receiveLimitMbps: *digits
        envVars: &strings {$ref: "#/components/schemas/Strings"}
        autoPause: {type: boolean, description: Whether expiry pauses it or deletes it}
        autoPauseMemory: {type: boolean, description: With false such a pause keeps only the disk}
        autoResume: {type: object, properties: {enabled: {type: boolean, description: Whether a proxied request wakes it}}}
        pausedRetentionSeconds: {$ref: "#/components/schemas/Retention"}
        allow_internet_access: *flag
        network: {allOf: [{$ref: "#/components/schemas/Egress"}, {$ref: "#/components/schemas/Ingress"}]}
        volumeMounts: &unsupported {$ref: "#/components/schemas/Unsupported"}
        iam: *unsupported
        mcp: {type: "null", description: aenv lacks this}
    Egress:
      type: object
      properties:
        allowOut: {type: array, maxItems: 1024, items: *text, description: "Addresses, ranges and domains. These beat denyOut", examples: [[192.0.2.1]]}
        denyOut: {type: array, maxItems: 1024, items: *text, description: Addresses and ranges, examples: [[0.0.0.0/0]]}
        sendLimitMbps: {$ref: "#/components/schemas/Mbps"}
        receiveLimitMbps: {$ref: "#/components/schemas/Mbps"}
        dnsServers: *unsupported
        rules: *unsupported
        egressProxy: *unsupported
    Ingress:
      type: object
      properties:
        allowPublicTraffic: {type: boolean, description: With false its ports need the traffic token}
        exposeLocalhostPorts: {type: boolean, description: Whether the proxy reaches what listens only on its loopback}
        maskRequestHost: {type: string, description: "The Host that its ports are sent, in which ${PORT} may stand"}
        httpsPorts: {type: array, maxItems: 256, items: {type: integer, minimum: 1, maximum: 65535}, description: Ports that speak TLS}
    Connect:
      description: The shape and autoPause may be repeated, but not changed
      type: object
      properties: {timeout: *seconds, memory: *memory, autoPause: *flag, cpuCount: *cpus, memoryMB: *memoryMB}
    Credentials:
      description: For a registry. They are not stored
      type: object
      required: [type]
      properties:
        type: {enum: [registry, aws, gcp]}
        username: *text
        password: *text
        awsAccessKeyId: *text
        awsSecretAccessKey: *text
        awsRegion: *text
        serviceAccountJson: *text
    Plan:
      type: object
      properties:
        fromImage: *image
        fromTemplate: *name
        fromImageRegistry: *credentials
        diskSizeMB: *diskMB
        pull: {type: boolean, description: With false a stored image is used without asking its registry}
        force: {type: boolean, description: Use no cached step}
        asDocker: {type: boolean, description: "Give the steps the image's own files, user and directory"}
        startCmd: *text
        readyCmd: *text
        steps:
          type: array
          maxItems: 1000
          items:
            type: object
            required: [type, args]
            properties:
              type: {enum: [RUN, COPY, ADD, ENV, ARG, WORKDIR, USER]}
              args: *texts
              force: *flag
              filesHash: {$ref: "#/components/schemas/Hash"}
              from: *name
              fromImage: *image
              keepOwner: *flag

    Identity:
      type: object
      required: [sandboxID, templateID, clientID, envdVersion, cpuCount, memoryMB]
      properties: {sandboxID: *text, templateID: *text, alias: *text, clientID: *text, envdVersion: *text, cpuCount: *count, memoryMB: *count}
    Access:
      type: object
      required: [domain, envdAccessToken, trafficAccessToken]
      properties: {domain: *text, envdAccessToken: *text, trafficAccessToken: *text}
    Sandbox: {allOf: [{$ref: "#/components/schemas/Identity"}, {$ref: "#/components/schemas/Access"}]}
    ListedSandbox:
      allOf: [{$ref: "#/components/schemas/Identity"}]
      required: [state, startedAt, endAt, diskSizeMB, durable, pausedRetentionSeconds, expiresAt]
      properties:
        state: {$ref: "#/components/schemas/State"}
        startedAt: *time
        endAt: *time
        diskSizeMB: *count
        metadata: *strings
        durable: {type: boolean, description: Whether its captures would survive a power cut}
        pausedRetentionSeconds: {type: [integer, "null"]}
        expiresAt: &timeOrNull {type: [string, "null"], format: date-time}
    SandboxDetail:
      allOf: [{$ref: "#/components/schemas/ListedSandbox"}, {$ref: "#/components/schemas/Access"}]
      required: [allowInternetAccess, network, lifecycle]
      properties:
        allowInternetAccess: *flag
        pauseMode: {enum: [full, filesystem]}
        network: {allOf: [{$ref: "#/components/schemas/Egress"}, {$ref: "#/components/schemas/Ingress"}]}
        lifecycle: {type: object, required: [onTimeout, autoResume], properties: {onTimeout: {enum: [pause, kill]}, autoResume: *flag}}
    Network:
      allOf: [{$ref: "#/components/schemas/Egress"}]
      required: [allowInternetAccess, openRanges, resolved, sent, received, recentDrops]
      properties:
        address: *text
        allowInternetAccess: *flag
        openRanges: *texts
        resolved: {type: array, items: {type: object, required: [name, address], properties: {name: *text, address: *text}}}
        sent: &counters
          type: object
          required: [bytes, packets, drops]
          properties: {bytes: *count, packets: *count, drops: &counts {type: object, additionalProperties: *count}}
        received: *counters
        recentDrops:
          type: array
          items:
            type: object
            required: [time, count, direction, reason]
            properties: {time: *time, count: *count, direction: {enum: [sent, received]}, reason: *text, protocol: *text, address: *text, port: *count, name: *text}
    LogEntry:
      type: object
      required: [timestamp, level, message, fields]
      properties: {timestamp: *time, level: {$ref: "#/components/schemas/Level"}, message: *text, fields: *strings}
    Sample:
      description: Sizes are in bytes. All but the net figures are the guest's own word
      type: object
      required: [timestamp, timestampUnix, cpuCount, cpuUsedPct, memUsed, memTotal, diskUsed, diskTotal]
      properties:
        timestamp: *time
        timestampUnix: &integer {type: integer}
        cpuCount: *count
        cpuUsedPct: &number {type: number}
        memUsed: *integer
        memTotal: *integer
        memCache: *integer
        diskUsed: *integer
        diskTotal: *integer
        netSentBytes: *count
        netReceivedBytes: *count
        netSentDrops: *count
        netReceivedDrops: *count
    Snapshot: {type: object, required: [snapshotID, names, durable], properties: {snapshotID: *text, names: *texts, durable: *flag}}
    Generation:
      type: object
      required: [node, kind, id]
      properties:
        node: *text
        parent: {type: string, description: "Its parent's node"}
        kind: {enum: [template, image, snapshot, sandbox, fork, rollback]}
        id: *text
        createdAt: *time
        state: {enum: [running, paused, lost, kept, rolledBack, gone]}
        skipped: {type: integer, description: The generations left out between it and its parent}
    Names: {type: object, required: [templateID, public, aliases, names], properties: {templateID: *text, public: *flag, aliases: *texts, names: *texts}}
    Size:
      type: object
      required: [cpuCount, memoryMB, diskSizeMB, envdVersion, createdAt, updatedAt]
      properties: {cpuCount: *count, memoryMB: *count, diskSizeMB: *count, envdVersion: *text, createdAt: *time, updatedAt: *time}
    Template:
      allOf: [{$ref: "#/components/schemas/Names"}, {$ref: "#/components/schemas/Size"}]
      required: [buildID, buildStatus, buildCount, spawnCount, lastSpawnedAt, createdBy]
      properties: {buildID: *text, buildStatus: *buildState, buildCount: *count, spawnCount: *count, lastSpawnedAt: *timeOrNull, createdBy: {type: "null"}}
    BuildEntry:
      type: object
      required: [timestamp, level, message]
      properties: {timestamp: *time, level: {$ref: "#/components/schemas/Level"}, message: *text, step: *text}
    Layer: {type: object, required: [digest, size, reused], properties: {digest: *text, size: *count, done: *count, reused: *flag, streamed: *flag}}
    Image:
      type: object
      required: [image, diskSizeMB, status, createdAt, layers]
      properties: {image: *text, diskSizeMB: *count, status: {enum: [converting, ready, error]}, error: *text, digest: *text, createdAt: *time, layers: *layers}
    Key: {type: object, required: [id, team, createdAt], properties: {id: *text, team: *text, name: *text, createdAt: *time}}
    Quota:
      description: limits has only those that are set. The team of the server's own key is empty
      type: object
      required: [team, limits, used]
      properties: {team: *text, limits: *counts, used: *counts}
    NodeUsage:
      type: object
      required: [time, memory, sandboxes]
      properties:
        time: *time
        memory:
          type: object
          required: [totalBytes, usedBytes, availableBytes, reserveBytes, guestBytes, overcommit, pressure, queued]
          properties:
            totalBytes: *integer
            usedBytes: *integer
            availableBytes: *integer
            reserveBytes: *integer
            guestBytes: *integer
            cgroup: *text
            overcommit: *number
            pressure: *text
            queued: *count
        sandboxes:
          type: array
          items:
            type: object
            required: [sandboxID, templateID, cpuCount, memoryMB, cpuSeconds, privateBytes, sharedBytes, swappedBytes, held]
            properties:
              sandboxID: *text
              templateID: *text
              alias: *text
              team: *text
              cpuCount: *count
              memoryMB: *count
              cpuSeconds: *number
              privateBytes: *integer
              sharedBytes: *integer
              swappedBytes: *integer
              held: *flag
    Node:
      type: object
      required: [nodeID, host, address, status, memoryBytes, freeBytes, cpuCount, idleCPUs, running, paused, lost]
      properties:
        nodeID: *text
        host: *text
        address: *text
        status: {enum: [ready, draining, unreachable, dead]}
        reportedAt: {type: string, format: date-time, description: "The time of the report that the figures are from. With none, they are zero"}
        memoryBytes: *count
        freeBytes: {type: integer, description: What starts may take before the next has to wait}
        cpuCount: *count
        idleCPUs: *number
        running: *count
        paused: *count
        lost: *count
        vmms: {type: object, additionalProperties: *texts, description: "The releases whose snapshots each VMM restores. An empty list is any"}
        drained: {type: boolean, description: "It is draining, and has no running or paused sandbox left"}
        stuck: {type: string, description: Why a sandbox that was to leave has not}
    Amount: {type: object, required: [objects, bytes], properties: {objects: *count, bytes: *count}}
    Storage:
      type: object
      required: [repository, kinds, named, held, garbage, nodes, cache]
      properties:
        repository: *text
        kinds: {type: object, additionalProperties: *amount}
        named: *amount
        held: *amount
        garbage: *amount
        nodes:
          type: array
          items: {type: object, required: [id, self, held], properties: {id: *text, host: *text, seen: *time, stopped: *flag, self: *flag, held: *amount}}
        cache:
          type: object
          properties: {limitBytes: *count, usedBytes: *count, hits: *count, misses: *count, fetchedBytes: *count, requests: *count}
