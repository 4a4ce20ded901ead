openapi: 3.1.0
info:
  title: Understudy sessions, keys and locks
  version: "1"
  description: Any member takes any request. Under `sessions.expose`, send the group's token as a bearer token.
servers:
  - url: http://127.0.0.1:7300
security: [{}, {token: []}]
paths:
  /v1/openapi.yaml:
    get:
      summary: This document
      responses:
        "200": {description: The document}
  /v1/sessions:
    post:
      summary: Open a session
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                timeout: {$ref: "#/components/schemas/Duration"}
                client: {type: string, maxLength: 128, description: A name to show in the listing}
      responses:
        "200":
          description: The session, with its timeout as granted. Keep the id secret.
          content:
            application/json:
              schema:
                type: object
                required: [id, timeout]
                properties:
                  id: {$ref: "#/components/schemas/SessionId"}
                  timeout: {$ref: "#/components/schemas/Duration"}
        "400": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "413": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/sessions/{id}:
    parameters: [$ref: "#/components/parameters/Id"]
    put:
      summary: Send a heartbeat
      responses:
        "204": {description: The session lasts at least its timeout from when this was sent}
        "400": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
    delete:
      summary: Close a session, with its keys, locks and watches
      responses:
        "204": {description: Closed}
        "400": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/sessions/{id}/events:
    parameters: [$ref: "#/components/parameters/Id"]
    get:
      summary: Stream the session's state and the events of its watches
      parameters:
        - {name: Last-Event-ID, in: header, schema: {type: integer, minimum: 0}}
      responses:
        "200":
          description: Connected, Disconnected, Expired, Missed, Created, Changed, Deleted and ChildrenChanged
          content:
            text/event-stream: {}
        "400": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/sessions/{id}/watches/{path}:
    parameters: [$ref: "#/components/parameters/Id", $ref: "#/components/parameters/Path"]
    put:
      summary: Watch a key for as long as the session lasts
      parameters:
        - {name: mode, in: query, schema: {$ref: "#/components/schemas/Mode"}}
      responses:
        "204": {description: Every later change is reported}
        "400": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
    delete:
      summary: Remove the session's watches of a key
      responses:
        "204": {description: Removed}
        "400": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/keys/{path}:
    parameters: [$ref: "#/components/parameters/Path"]
    get:
      summary: Read, list or watch a key
      parameters:
        - {name: list, in: query, schema: {type: boolean}, description: Describe the key and name its children}
        - {name: stale, in: query, schema: {type: boolean}, description: Do not ask the primary how current this member is}
        - {name: watch, in: query, schema: {$ref: "#/components/schemas/Mode"}, description: Stream its changes}
      responses:
        "200":
          description: The value, the description or the stream
          headers:
            ETag: {schema: {type: string}, description: The revision of the value}
            Understudy-Stale: {schema: {type: string}, description: Present if a newer value may have been confirmed}
          content:
            application/octet-stream: {}
            application/json: {schema: {$ref: "#/components/schemas/Key"}}
            text/event-stream: {}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
    put:
      summary: Set a key, creating it and its parents if need be
      parameters:
        - {name: session, in: query, schema: {$ref: "#/components/schemas/SessionId"}, description: Make it ephemeral}
        - {name: sequential, in: query, schema: {type: boolean}, description: Add ten rising digits to the path}
        - $ref: "#/components/parameters/IfMatch"
        - {name: If-None-Match, in: header, schema: {type: string, enum: ["*"]}, description: Only create}
      requestBody:
        content:
          application/octet-stream: {schema: {type: string, format: binary}}
      responses:
        "200": {$ref: "#/components/responses/Key"}
        "201": {$ref: "#/components/responses/Key"}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "412": {$ref: "#/components/responses/Error"}
        "413": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
    delete:
      summary: Delete a key that has no children
      parameters: [$ref: "#/components/parameters/IfMatch"]
      responses:
        "204": {description: Deleted}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "412": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/transactions:
    post:
      summary: Do all of the operations or none
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [operations]
              additionalProperties: false
              properties:
                operations:
                  type: array
                  maxItems: 1000
                  items:
                    oneOf: [$ref: "#/components/schemas/Put", $ref: "#/components/schemas/DeleteOrCheck"]
      responses:
        "200":
          description: One result for each operation
          content:
            application/json:
              schema:
                type: object
                required: [results]
                properties:
                  results: {type: array, items: {$ref: "#/components/schemas/Key"}}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "413": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/locks/{name}:
    parameters:
      - {name: name, in: path, required: true, schema: {type: string, minLength: 1}}
      - {name: session, in: query, required: true, schema: {$ref: "#/components/schemas/SessionId"}}
    post:
      summary: Wait for a lock. Asking again keeps the session's place in the queue.
      parameters:
        - {name: wait, in: query, schema: {$ref: "#/components/schemas/Duration"}, description: Then leave the queue with 409}
      responses:
        "200":
          description: The session holds the lock
          content:
            application/json:
              schema:
                type: object
                required: [token]
                properties:
                  token: {type: integer, description: Higher than that of every earlier holder}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "409": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
    delete:
      summary: Release a lock, or leave its queue
      parameters:
        - {name: token, in: query, schema: {type: integer, minimum: 0}, description: Release only this grant}
      responses:
        "204": {description: Released}
        "400": {$ref: "#/components/responses/Error"}
        "403": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
  /v1/admin/sessions:
    get:
      summary: List the sessions (not served to other pods)
      responses:
        "200":
          description: The sessions
          content:
            application/json:
              schema:
                type: object
                required: [stale, sessions]
                properties:
                  stale: {type: boolean}
                  sessions: {type: array, items: {$ref: "#/components/schemas/Session"}}
  /v1/admin/sessions/{number}:
    parameters:
      - {name: number, in: path, required: true, schema: {$ref: "#/components/schemas/SessionNumber"}}
    delete:
      summary: End a session (not served to other pods)
      responses:
        "204": {description: Ended}
        "400": {$ref: "#/components/responses/Error"}
        "410": {$ref: "#/components/responses/Error"}
        "429": {$ref: "#/components/responses/Error"}
        "503": {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    Id: {name: id, in: path, required: true, schema: {$ref: "#/components/schemas/SessionId"}}
    Path: {name: path, in: path, required: true, schema: {type: string, maxLength: 4095}, description: It may hold slashes}
    IfMatch: {name: If-Match, in: header, schema: {type: string, pattern: '^(\*|"[0-9]+")$'}, description: An ETag or *}
  responses:
    Key:
      description: The key as written
      content:
        application/json: {schema: {$ref: "#/components/schemas/Key"}}
    Error:
      description: Why not. 429 and 503 come with Retry-After. Only after InDoubt may a write yet take effect.
      content:
        application/json:
          schema:
            type: object
            required: [error, message]
            properties:
              error:
                enum: [BadAcl, BadPath, Busy, Changed, EphemeralParent, Exists, Expired, Forbidden, Held, InDoubt,
                  LimitReached, Malformed, Moved, NoKey, NoWatch, NotEmpty, NotQueued, Reserved, TooLarge,
                  Unauthorized, Unavailable]
              message: {type: string}
              operation: {type: integer, description: The place of the operation that failed}
  schemas:
    Duration: {type: string, pattern: "^([0-9]+(ms|s|m|h))+$", examples: [10s]}
    SessionId: {type: string, pattern: "^[0-9a-f]{48}$"}
    SessionNumber: {type: string, pattern: "^[0-9a-f]{16}$", description: The public start of a session's id}
    Mode: {type: string, enum: [lasting, subtree, once, children]}
    Key:
      type: object
      required: [path, revision, createdRevision, version]
      additionalProperties: false
      properties:
        path: {type: string}
        revision: {type: integer}
        createdRevision: {type: integer}
        version: {type: integer, description: How often it was set since it was created}
        owner: {$ref: "#/components/schemas/SessionNumber"}
        children: {type: array, items: {type: string}}
    Put:
      type: object
      required: [op, path]
      additionalProperties: false
      properties:
        op: {const: put}
        path: {type: string, pattern: "^/"}
        value: {type: string}
        valueBase64: {type: string, format: byte}
        ifRevision: {type: integer, minimum: 0}
        ifAbsent: {type: boolean}
        session: {$ref: "#/components/schemas/SessionId"}
        sequential: {type: boolean}
    DeleteOrCheck:
      type: object
      required: [op, path]
      additionalProperties: false
      properties:
        op: {enum: [delete, check]}
        path: {type: string, pattern: "^/"}
        ifRevision: {type: integer, minimum: 0}
    Session:
      type: object
      required: [number, client, member, timeout, ageSeconds, ephemeralKeys, watches, holds, awaits]
      additionalProperties: false
      properties:
        number: {$ref: "#/components/schemas/SessionNumber"}
        client: {type: string}
        member: {type: string}
        timeout: {$ref: "#/components/schemas/Duration"}
        ageSeconds: {type: integer}
        ephemeralKeys: {type: integer}
        watches: {type: integer}
        holds: {type: array, items: {type: string}}
        awaits: {type: array, items: {type: string}}
