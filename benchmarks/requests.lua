-- Makes wrk's requests for every system. Settings come as name=value arguments; see load.py.
local threads, ports = {}, {}
for port in os.getenv("BENCH_PORTS"):gmatch("%d+") do ports[#ports + 1] = port end

function setup(thread)
  thread.addr = wrk.lookup("127.0.0.1", ports[#threads % #ports + 1])[1]
  thread:set("id", #threads)
  threads[#threads + 1] = thread
end

local s, pool, zipfian, signed, modified = {}, nil, nil, {}, nil
local made, replayed = 0, 0
failed_operations, reused = 0, 0 -- Global, so that done() can read them.

local function existing_key()
  local index
  if zipfian then
    local point, low, high = math.random() * zipfian[s.keys], 1, s.keys
    while low < high do
      local middle = math.floor((low + high) / 2)
      if zipfian[middle] < point then low = middle + 1 else high = middle end
    end
    index = low - 1
  else
    index = math.random(0, s.keys - 1)
  end
  return string.format("k%015d", index)
end

local function key_to_write()
  if s.new_keys == 0 then return existing_key() end
  made = made + 1
  return string.format("p%04d%02d%09d", s.run, id, made)
end

-- Values differ from one another, or compression would flatter the storage engines.
local function raw_value()
  local start = math.random(#pool - s.value_bytes)
  return pool:sub(start, start + s.value_bytes - 1)
end

local function base64_value()
  local length = math.ceil(s.value_bytes * 4 / 3)
  local start = math.random(#pool - length)
  return pool:sub(start, start + length - 1) .. string.rep("=", -length % 4)
end

local function post(path, body)
  return wrk.format("POST", path, { ["Content-Type"] = "application/json" }, body)
end

local function batch(operation)
  local operations = {}
  for i = 1, s.batch do operations[i] = operation() end
  return post("/v1/batch", '{"ops":[' .. table.concat(operations, ",") .. "]}")
end

local function next_signed()
  replayed = replayed + 1
  if replayed > #signed then reused = 1 end
  return signed[(replayed - 1) % #signed + 1]
end

-- All connections of a thread share the newest revision that any has seen, which spares etcd a read.
local revision = 0

local function transaction(key, target, field, number)
  return post("/v3/kv/txn", string.format(
    '{"compare":[{"key":"%s","target":"%s","%s":%d}],"success":[{"requestPut":{"key":"%s","value":"%s"}}],'
      .. '"failure":[{"requestRange":{"key":"%s"}}]}',
    key, target, field, number, key, s.counts == 1 and "MTIz" or base64_value(), key
  ))
end

-- A JSON array's items, one for each key.
local function for_each(keys, item)
  local items = {}
  for i, key in ipairs(keys) do items[i] = item(key) end
  return table.concat(items, ",")
end

local function distinct_keys()
  local keys, taken = {}, {}
  while #keys < s.together do
    local key = key_to_write()
    if not taken[key] then keys[#keys + 1], taken[key] = key, true end
  end
  return keys
end

local function our_transaction(keys)
  local condition = s.if_absent == 1 and ',"if_none_match":"*"' or ""
  local puts = for_each(keys, function(key)
    return '{"op":"put","key":"' .. key .. '","value":"' .. base64_value() .. '"' .. condition .. "}"
  end)
  made = made + 1
  local headers = s.has_id == 1 and { ["Idempotency-Key"] = s.run .. "/" .. id .. "/" .. made } or {}
  return wrk.format("POST", "/v1/transaction", headers, '{"ops":[' .. puts .. "]}")
end

local function etcd_transaction(keys)
  return post("/v3/kv/txn", string.format(
    '{"compare":[%s],"success":[%s]}',
    for_each(keys, function(key) return '{"key":"' .. key .. '","target":"CREATE","create_revision":0}' end),
    for_each(keys, function(key) return '{"requestPut":{"key":"' .. key .. '","value":"' .. base64_value() .. '"}}' end)
  ))
end

-- An operation's name and its body, with places that are filled in anew each time; see systems/tables.py.
local operation, template

local function table_request(key)
  made = made + 1
  local number = string.format("%04d%02d%09d", s.run, id, made)
  local group = string.format("g%d", math.random(0, s.groups - 1))
  return wrk.format("POST", "/", {
    ["X-Amz-Target"] = "DynamoDB_20120810." .. operation,
    ["amz-sdk-invocation-id"] = number,
    ["amz-sdk-request"] = "attempt=1",
  }, (template:gsub("@(%l+)", function(name)
    return name == "value" and base64_value() or ({ key = key, group = group, number = number })[name]
  end)))
end

local dialects = {
  dynamodb = { get = table_request },
  kvstore = {
    get = function(key) return wrk.format("GET", "/v1/kv/" .. key) end,
    put = function(key) return wrk.format("PUT", "/v1/kv/" .. key, {}, raw_value()) end,
    create = function(key) return wrk.format("PUT", "/v1/kv/" .. key, { ["If-None-Match"] = "*" }, raw_value()) end,
    count = function() return wrk.format("POST", "/v1/increment/n" .. existing_key()) end,
    transact = our_transaction,
  },
  batch = {
    get = function()
      return batch(function() return '{"op":"get","key":"' .. existing_key() .. '"}' end)
    end,
    put = function()
      return batch(function()
        return '{"op":"put","key":"' .. key_to_write() .. '","value":"' .. base64_value() .. '"}'
      end)
    end,
  },
  etcd = {
    get = function(key) return post("/v3/kv/range", '{"key":"' .. key .. '"}') end,
    put = function(key) return post("/v3/kv/put", '{"key":"' .. key .. '","value":"' .. base64_value() .. '"}') end,
    create = function(key) return transaction(key, "CREATE", "create_revision", 0) end,
    count = function() return transaction("aG90", "MOD", "mod_revision", revision) end,
    transact = etcd_transaction,
  },
  signed = {
    get = next_signed,
    put = function() return next_signed() .. raw_value() end,
  },
}

function init(arguments)
  for _, argument in ipairs(arguments) do
    local name, value = argument:match("([^=]+)=(.*)")
    s[name] = tonumber(value) or value
  end
  math.randomseed(s.run * 100 + id)
  local encoded = s.dialect == "etcd" or s.dialect == "batch" or s.dialect == "dynamodb" or s.together > 0
  pool = assert(io.open(s.directory .. (encoded and "/values.base64" or "/values"), "rb")):read("*a")
  if s.zipfian == 1 then
    zipfian = { [0] = 0 }
    for rank = 1, s.keys do zipfian[rank] = zipfian[rank - 1] + rank ^ -0.99 end
  end
  if s.dialect == "dynamodb" then
    operation, template = assert(io.open(s.directory .. "/template")):read("*l", "*a")
  end
  if s.dialect == "signed" then
    local heads = assert(io.open(s.directory .. "/signed." .. id, "rb")):read("*a")
    for head in heads:gmatch(".-\r\n\r\n") do signed[#signed + 1] = head end
  end
  -- Both hooks slow wrk down, so they exist only when they are needed.
  local refused = 0
  if s.dialect == "batch" or s.waits == 1 then
    function response(status, _, body)
      local is_refusal = status == 503 or (status == 400 and body:find("Throttling", 1, true))
      if is_refusal and s.waits == 1 then refused = refused + 1 end
      if status ~= 200 or s.dialect ~= "batch" then return end
      -- A plain search, because a pattern would take a fifth of the machine.
      local succeeded, at = -1, 0
      while at do succeeded, at = succeeded + 1, body:find('"status":2', at + 1, true) end
      failed_operations = failed_operations + s.batch - succeeded
    end
  end
  if s.dialect == "etcd" and s.counts == 1 then
    function response(_, _, body)
      local won = body:find('"succeeded":true', 1, true)
      revision = math.max(revision, tonumber(body:match(won and '"revision":"(%d+)"' or '"mod_revision":"(%d+)"')) or 0)
      if not won then failed_operations = failed_operations + 1 end
    end
  end
  if s.pause_ms > 0 then
    function delay() return math.floor(-math.log(1 - math.random()) * s.pause_ms + 0.5) end
  elseif s.waits == 1 then
    -- wrk does not say which connection asks, so the next one pays for a refusal.
    function delay()
      if refused == 0 then return 0 end
      refused = refused - 1
      return math.random(1000, 1500)
    end
  end
end

local function new_request()
  local dialect = dialects[s.dialect]
  if modified then
    local key = modified
    modified = nil
    return dialect.put(key)
  end
  if s.together > 0 then return dialect.transact(distinct_keys()) end
  if s.counts == 1 then return dialect.count() end
  if s.if_absent == 1 then return dialect.create(key_to_write()) end
  if math.random() < s.reads then return dialect.get(existing_key()) end
  if s.read_first == 0 then return dialect.put(key_to_write()) end
  modified = existing_key()
  return dialect.get(modified)
end

-- Making a large request would cost wrk more than refusing it costs a node, so a flood repeats a few.
local repeated, sent = {}, 0

function request()
  if s.waits == 0 or s.batch * s.value_bytes < 65536 then return new_request() end
  sent = sent % 16 + 1
  repeated[sent] = repeated[sent] or new_request()
  return repeated[sent]
end

function done(summary, latency)
  local errors, failed, reused = summary.errors, 0, false
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("failed_operations")
    reused = reused or thread:get("reused") == 1
  end
  io.write(string.format(
    '{"answered":%d,"refused":%d,"lost":%d,"failed_operations":%d,"reused":%s,"us":%d,"p50_us":%d,"p99_us":%d,"max_us":%d}\n',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    failed, tostring(reused), summary.duration, latency:percentile(50), latency:percentile(99), latency.max
  ))
end
