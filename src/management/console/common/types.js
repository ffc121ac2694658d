// What the HTTP API answers, as far as the console reads it. Times are microseconds, and timestamps milliseconds.

/** @typedef {Record<string, unknown>} Table */
/**
 * @typedef {Record<`${string}_details`, { rate: number } | undefined>
 *   & { deduplicate?: number, deduplication_overflow?: number }} MessageStats Of the others, only the rates are read.
 */
/** @template Row @typedef {{ items: Row[], page: number, filtered_count: number, total_count: number }} Paged */

/** @typedef {{ count: number, p50: number, p90: number, p99: number, p999: number, max: number }} Summary */
/** @typedef {Summary & { buckets?: [bound: number, count: number][] }} Distribution */

/**
 * @typedef {object} Overview
 * @property {string} cluster_name
 * @property {string} product_version
 * @property {string} node
 * @property {string[]} alarms
 * @property {{ name: string, running: boolean, alarms: string[] }[]} [nodes] Only a cluster has this and the next.
 * @property {boolean} [has_majority]
 * @property {Record<"connections" | "channels" | "exchanges" | "queues" | "consumers", number>} object_totals
 * @property {Record<"messages_ready" | "messages_unacknowledged" | "messages_delayed", number>} queue_totals
 * @property {{ node: string, protocol: string, ip_address: string, port: number }[]} [listeners]
 */

/**
 * @typedef {Record<"uptime" | "mem_used" | "mem_limit" | "disk_free" | "disk_free_limit" | "fd_used" | "fd_total", number>
 *   & { name: string, running: boolean, mem_alarm: boolean, disk_free_alarm: boolean }} BrokerNode
 */

/**
 * @typedef {Record<"name" | "address" | "role" | "state", string> & Record<"ready" | "drained" | "leaving", boolean>
 *   & Record<"round_trip" | "connections" | "messages", number | null>} Member
 */

/** @typedef {{ leader: string | null, nodes: Member[] }} ClusterStatus */

/**
 * @typedef {object} Memory
 * @property {{ rss: number }} total
 * @property {Record<string, number>} accounts
 * @property {{ vhost: string, name: string, delayed_exchange: boolean, memory: number }[]} largest_queues
 * @property {{ name: string, user: string | null, memory: number }[]} largest_connections
 */

/** @typedef {"turn" | "socket_to_socket" | "sync"} Measure */
/** @typedef {Record<Measure, Distribution | null> & { busy: number }} Load */
/** @typedef {{ timestamp: number, length: number, cpu: number, activity: string }} LongTurn */
/**
 * @typedef {Load & { node?: string, reactor: number, core: number | null, connections: number, queues: number, long_turns: LongTurn[] }} Reactor
 */

/**
 * @typedef {Traffic & Partial<Load> & Record<"wait" | "ack" | "confirm", Summary | null>} Sample
 */

/**
 * @typedef {object} Traffic
 * @property {number} timestamp
 * @property {number} length
 * @property {{ vhost: string | null, name: string, behind: number } | null} worst_queue
 * @property {number} messages_delayed
 * @property {number} messages_ready
 * @property {number} messages_unacknowledged
 * @property {Record<string, number>} rates
 * @property {Load[]} [reactors]
 */

/**
 * @typedef {object} Declared
 * @property {string} vhost
 * @property {string} name
 * @property {string} type
 * @property {boolean} durable
 * @property {boolean} auto_delete
 * @property {Table} arguments
 * @property {string | null} [policy]
 * @property {MessageStats} [message_stats]
 */

/** @typedef {Declared & { internal: boolean, alternate_exchange: string | null, alternate_exchange_missing: boolean }} Exchange */
/** @typedef {{ kind: "exchange" | "queue", name: string }} Place */

/**
 * @typedef {Record<"term" | "elections" | "commit_time" | "lag", number | null> & { wanted: string[],
 *   members: { node: string, voter: boolean, online: boolean, lag: number | null }[] }} Replication
 */

/**
 * @typedef {object} QueueState
 * @property {boolean} exclusive
 * @property {string} state
 * @property {string} node
 * @property {string | null} [leader]
 * @property {string[]} [members]
 * @property {string[]} [online]
 * @property {Replication} [replication]
 * @property {number} reactor
 * @property {number} consumers
 * @property {number} messages
 * @property {number} messages_ready
 * @property {number} messages_unacknowledged
 * @property {number} messages_delayed
 * @property {number} [deduplication_ids]
 * @property {number} message_bytes
 * @property {number} message_bytes_ready
 * @property {number} [first_offset] Only a stream has this and the next two.
 * @property {number} [next_offset]
 * @property {number | null} [max_lag]
 * @property {number} memory
 * @property {string | null} [operator_policy]
 * @property {string | null} dead_letter_exchange
 * @property {boolean} dead_letter_exchange_missing
 * @property {string | null} dead_letter_routing_key
 * @property {Table} [settings]
 * @property {Consumer[]} [consumer_details]
 * @property {Record<"wait" | "ack", Distribution | null> & Record<"window" | "behind", number>
 *   & Record<"oldest_age" | "oldest_unacked_age", number | null>} [latency]
 */

/** @typedef {Declared & QueueState} Queue */

/**
 * @typedef {object} Binding
 * @property {string} vhost
 * @property {string} source
 * @property {string} destination
 * @property {"queue" | "exchange"} destination_type
 * @property {string} routing_key
 * @property {Table} arguments
 * @property {string} properties_key
 */

/**
 * @typedef {object} Connection
 * @property {string} name
 * @property {string} vhost
 * @property {string} user
 * @property {string} state
 * @property {string} protocol
 * @property {string} auth_mechanism
 * @property {string} peer_host
 * @property {number} peer_port
 * @property {boolean} ssl
 * @property {number} channels
 * @property {number} channel_max
 * @property {number} frame_max
 * @property {number} timeout
 * @property {number} connected_at
 * @property {string} node
 * @property {number} reactor
 * @property {Table} client_properties
 * @property {{ rate: number }} [recv_oct_details]
 * @property {{ rate: number }} [send_oct_details]
 */

/**
 * @typedef {object} Channel
 * @property {string} name
 * @property {number} number
 * @property {string} vhost
 * @property {string} user
 * @property {string} state
 * @property {boolean} confirm
 * @property {boolean} transactional
 * @property {string} node
 * @property {number} reactor
 * @property {number} consumer_count
 * @property {number} prefetch_count
 * @property {number} messages_unacknowledged
 * @property {number} messages_unconfirmed
 * @property {{ name: string, peer_host: string, peer_port: number }} connection_details
 * @property {Consumer[]} [consumer_details]
 * @property {MessageStats} [message_stats]
 */

/**
 * @typedef {object} Consumer
 * @property {string} consumer_tag
 * @property {{ vhost: string, name: string }} queue
 * @property {{ name: string, number: number, peer_host: string, peer_port: number }} channel_details
 * @property {boolean} active
 * @property {number} messages_unacknowledged
 * @property {MessageStats} message_stats
 * @property {Record<"ack_time" | "oldest_unacked_age", number | null>} latency
 * @property {boolean} ack_required
 * @property {boolean} exclusive
 * @property {number} prefetch_count
 * @property {Table} arguments
 */

/**
 * @typedef {object} Message
 * @property {string} exchange
 * @property {string} routing_key
 * @property {boolean} redelivered
 * @property {Table & { headers?: Table }} properties
 * @property {string} payload
 * @property {"string" | "base64"} payload_encoding
 * @property {number} payload_bytes
 * @property {string} [state]
 * @property {number} [age]
 * @property {number} [arrived]
 * @property {number | null} [due]
 * @property {{ consumer_tag: string | null, channel: string, user: string } | null} [holder]
 * @property {number | null} [held_for]
 */

/** @typedef {{ total: number, offset: number, items: Message[] }} Peek */
/** @typedef {Record<"offset" | "first_offset" | "next_offset", number> & { items: (Message & { offset: number })[] }} StreamPeek */
/** @typedef {Record<"next_offset" | "lag" | "consumers", number> & { name: string }} StoredOffset */

/**
 * What one request of a repair has done.
 * @typedef {Record<"total" | "examined" | "count", number> & Partial<Record<"unacked" | "not_dead" | "queue_gone", number>>
 *   & { next: string | null, stopped: string | null, messages?: Message[] }} Stretch
 */

/**
 * @typedef {object} Explanation
 * @property {boolean} routed
 * @property {string[]} queues
 * @property {string | null} reason
 * @property {{ name: string, outcome: string, alternate_exchange: string | null }[]} exchanges
 * @property {(Binding & { matched: boolean })[]} bindings
 */

/**
 * @typedef {Record<"vhost" | "reason" | "exchange" | "routing_key" | "sender", string>
 *   & { timestamp: number, queue: string | null }} Drop
 */

/** @typedef {{ name: string, tags: string[], password_hash?: string, hashing_algorithm?: string }} User */
/** @typedef {Record<"user" | "vhost" | "configure" | "write" | "read", string>} Permission */
/** @typedef {Record<"user" | "vhost" | "exchange" | "write" | "read", string>} TopicPermission */
/** @typedef {{ vhost?: string, user?: string, value: Record<string, number> }} Limits */

/**
 * @typedef {object} Vhost
 * @property {string} name
 * @property {string} description
 * @property {string[]} tags
 * @property {string} default_queue_type
 * @property {boolean} protected_from_deletion
 * @property {number} [messages_ready]
 * @property {number} [messages]
 * @property {number} [messages_unacknowledged]
 * @property {number} [messages_delayed]
 * @property {MessageStats} [message_stats]
 */

/**
 * @typedef {{ vhost: string, name: string, pattern: string, "apply-to": string, priority: number, definition: Table,
 *   inert_keys: string[], missing_exchanges: string[] }} Policy
 */

/** How often something happens to messages, per second. @param {{ message_stats?: MessageStats }} object @param {string} event */
export const rateOf = (object, event) => object.message_stats?.[`${event}_details`]?.rate ?? 0;
