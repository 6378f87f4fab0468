package translate

import (
	"cmp"
	"strings"
)

// alias is a tool of Responses that chat cannot take as it is.
type alias struct {
	namespace, name text
	// custom tools take free text. Chat gives that to a function with one argument, input.
	custom bool
}

const (
	noParameters     = `{"type":"object","properties":{}}`
	customParameters = `{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}`
)

// qualified is a tool's name in chat, which has no namespaces.
func qualified(namespace, name text) text {
	if namespace == "" {
		return name
	}
	return text(strings.TrimSuffix(string(namespace), "__")) + "__" + name
}

func (c *conversion) responsesTools(tools value, namespace text) {
	for tool := range tools.Children() {
		switch kind := tool.Get("type").Text(); {
		case c.LlamaCpp:
			if kind == "function" {
				c.tools = append(c.tools, `{"type":"function","function":`+without(tool, "type")+"}")
			}
		case kind == "function":
			parameters := noParameters
			if schema := tool.Get("parameters"); !schema.IsNull() {
				parameters = schema.Raw()
			}
			c.addTool(c.nameInChat(alias{namespace, c.need(tool, "name"), false}), textOf(tool.Get("description")), parameters, "")
		case kind == "custom":
			description := textOf(tool.Get("description"))
			if format := tool.Get("format"); format.Get("definition").IsString() {
				description += `\n\nThe input must follow this ` + textOf(format.Get("syntax")) + ` grammar:\n` + textOf(format.Get("definition"))
			}
			c.addTool(c.nameInChat(alias{namespace, c.need(tool, "name"), true}), description, customParameters, "")
		case kind == "namespace" && namespace == "":
			c.responsesTools(c.list(tool, "tools"), c.need(tool, "name"))
		case kind == "web_search": // Codex offers it with every request
		default:
			c.refuseType(tool, "a function, a custom tool or a namespace of those")
		}
	}
}

// nameInChat also notes how to turn a call of the tool back.
func (c *conversion) nameInChat(a alias) text {
	name := qualified(a.namespace, a.name)
	if a.namespace != "" || a.custom {
		if c.aliases == nil {
			c.aliases = map[string]alias{}
		}
		c.aliases[string(name)] = a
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
		c.refuse(choice, "", "the request has no tool that this engine can call. Add a function tool.")
	case kind == "auto", kind == "none", kind == "required":
		c.set("tool_choice", `"`+kind+`"`)
	case kind == "function", kind == "custom":
		c.chooseTool(qualified(textOf(choice.Get("namespace")), c.need(choice, "name")))
	default:
		c.refuse(choice, "", "%.60q cannot be given to this engine, which has only chat completions. Use auto, none, required or one function.", kind)
	}
}
