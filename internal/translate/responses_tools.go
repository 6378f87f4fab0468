package translate

import (
	"cmp"
	"strings"
)

// alias is a tool of Responses that chat cannot take as it is.
type alias struct {
	namespace, name text
	kind            toolKind
}

type toolKind uint8

const (
	functionTool toolKind = iota
	customTool            // takes free text, which chat gives to a function with one argument, input
	searchTool            // has the client look for more tools
)

const (
	searchName   = "tool_search"
	noToolToCall = "the request has no tool that this engine can call. Add a function tool."
)

const (
	noParameters     = `{"type":"object","properties":{}}`
	customParameters = `{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}`
)

// qualified is a tool's name in chat, which has no namespaces.
func qualified(namespace, name text) text {
	if namespace == "" || namespace == "functions" { // the default one
		return name
	}
	return text(strings.TrimSuffix(string(namespace), "__")) + "__" + name
}

func (c *conversion) responsesTools(tools value, namespace text) {
	for tool := range tools.Children() {
		switch kind := tool.Get("type").Text(); {
		case kind == "function":
			c.addFunction(alias{namespace, c.need(tool, "name"), functionTool}, tool)
		case kind == "tool_search" && tool.Get("execution").Text() == "client":
			c.addFunction(alias{"", searchName, searchTool}, tool)
		case kind == "custom":
			description := textOf(tool.Get("description"))
			if format := tool.Get("format"); format.Get("definition").IsString() {
				description += `\n\nThe input must follow this ` + textOf(format.Get("syntax")) + ` grammar:\n` + textOf(format.Get("definition"))
			}
			c.addTool(c.nameInChat(alias{namespace, c.need(tool, "name"), customTool}), description, customParameters)
		case kind == "namespace" && namespace == "":
			c.responsesTools(c.list(tool, "tools"), c.need(tool, "name"))
		case kind == "web_search": // Codex offers it with every request
		default:
			c.hostedTool(tool, "a function, a custom tool or a namespace of those")
		}
	}
}

func (c *conversion) addFunction(a alias, tool value) {
	parameters := noParameters
	if schema := tool.Get("parameters"); !schema.IsNull() {
		parameters = schema.Raw()
	}
	c.addTool(c.nameInChat(a), textOf(tool.Get("description")), parameters)
}

// searchResult adds the tools that a search found, and tells the model their names.
func (c *conversion) searchResult(item value) {
	m, tools := message{role: "tool", callID: c.need(item, "call_id")}, c.list(item, "tools")
	c.responsesTools(tools, "")
	for tool := range tools.Children() {
		name, members := textOf(tool.Get("name")), tool.Get("tools")
		if members == nil {
			m.add(textPart, toolNotice(name, true))
		}
		for member := range members.Children() {
			m.add(textPart, toolNotice(qualified(name, textOf(member.Get("name"))), true))
		}
	}
	c.messages = append(c.messages, m)
}

// nameInChat also notes how to turn a call of the tool back.
func (c *conversion) nameInChat(a alias) text {
	name := qualified(a.namespace, a.name)
	if a.namespace != "" || a.kind != functionTool {
		c.aliases[strings.Clone(string(name))] = alias{a.namespace.clone(), a.name.clone(), a.kind} // the reply outlives the request
	}
	return name
}

func (c *conversion) responsesToolChoice(choice value) {
	kind := cmp.Or(choice.Text(), choice.Get("type").Text())
	if len(c.tools) > 0 { // servers refuse these among no tools
		c.copyFields("parallel_tool_calls")
	}
	switch {
	case choice.IsNull(), len(c.tools) == 0 && (kind == "auto" || kind == "none"):
	case len(c.tools) == 0 && kind == "required":
		c.refuse(choice, "", noToolToCall)
	case kind == "auto", kind == "none", kind == "required":
		c.set("tool_choice", `"`+kind+`"`)
	case kind == "function", kind == "custom":
		c.chooseTool(qualified(textOf(choice.Get("namespace")), c.need(choice, "name")))
	default:
		c.refuse(choice, "", "%.60q cannot be given to this engine, which is spoken to in chat completions. Use auto, none, required or one function.", kind)
	}
}
